"""Turns regular expressions into grammar, refusing what a grammar cannot say."""

import re
from typing import Any

from ovserve.chat.grammar.characters import EVERYTHING, Characters, Quoting, complement
from ovserve.chat.grammar.ebnf import EMPTY, Rules, either
from ovserve.chat.parsing.spelling import Nodes, parse_pattern

MAX_PATTERN_LENGTH = 16_384

# As in JSON Schema, the categories are ASCII.
_CATEGORIES = {
    "DIGIT": [(0x30, 0x39)],
    "WORD": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
    "SPACE": [(0x09, 0x0D), (0x20, 0x20)],
}
_SINGLE = {"LITERAL", "NOT_LITERAL", "ANY", "IN"}
_REPEATS = {"MAX_REPEAT", "MIN_REPEAT"}
_STARTS = {"AT_BEGINNING", "AT_BEGINNING_STRING"}
_ENDS = {"AT_END", "AT_END_STRING"}
# The engine tries much of the vocabulary on each class before it gives any request a token.
_CLASS_COST = 400
_UNBOUNDED = 2**32 - 1
_UNSUPPORTED = {
    "ASSERT": "lookaround",
    "ASSERT_NOT": "lookaround",
    "GROUPREF": "a back reference",
    "AT": "a word boundary, or an anchor in its middle",
}


def whole_match(rules: Rules, pattern: str) -> str | None:
    """Raw text that matches from end to end."""
    nodes = _parse(pattern)
    return _Translator(rules, Quoting(), nodes).sequence(nodes, first=True, last=True)


def containing_match(
    rules: Rules, pattern: str, quoting: Quoting, least: int, most: int | None
) -> str | None:
    """The inside of a string that has a match and a length from `least` to `most`."""
    nodes = _parse(pattern)
    translator = _Translator(rules, quoting, nodes)
    core = [node for node in nodes if str(node[0]) != "AT"]
    body = translator.sequence(nodes, first=True, last=True)
    shortest, longest = nodes.getwidth()
    if body is None or longest < least or (most is not None and shortest > most):
        if body is not None and longest < least and not translator.anchors >= {"start", "end"}:
            raise ValueError(f"pattern {pattern!r} cannot be enforced together with a length")
        return None
    if least <= shortest and most is None:
        padding = rules.repeat(quoting.one_of(EVERYTHING) or EMPTY, 0, None)
        before, after = (EMPTY if e in translator.anchors else padding for e in ("start", "end"))
        return f"{before} {body} {after}"
    if least <= shortest and most is not None and longest <= most:
        return body
    if len(core) == 1 and str(core[0][0]) in _REPEATS and core[0][1][2].getwidth() == (1, 1):
        limit = min(longest, _UNBOUNDED if most is None else most)
        return translator.repeat(max(least, shortest), limit, core[0][1][2])
    raise ValueError(f"pattern {pattern!r} cannot be enforced together with a length")


def _parse(pattern: str) -> Nodes:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise ValueError(f"a pattern has over {MAX_PATTERN_LENGTH} characters")
    nodes = parse_pattern(pattern)
    if nodes.state.flags & (re.IGNORECASE | re.MULTILINE):
        raise ValueError("a pattern with the flag i or m cannot be enforced")
    return nodes


class _Translator:
    def __init__(self, rules: Rules, quoting: Quoting, pattern: Nodes) -> None:
        self._rules = rules
        self._quoting = quoting
        self._dot = EVERYTHING if pattern.state.flags & re.DOTALL else complement([(10, 10)])
        self.anchors: set[str] = set()

    def sequence(self, nodes: Nodes, *, first: bool, last: bool) -> str | None:
        """`first` and `last` say whether these nodes begin and end the whole pattern."""
        self._rules.spend(len(nodes))
        parts = [
            self._node(str(operation), argument, first and i == 0, last and i == len(nodes) - 1)
            for i, (operation, argument) in enumerate(nodes)
        ]
        return None if None in parts else " ".join(filter(None, parts)) or EMPTY

    def repeat(self, least: int, most: int, nodes: Nodes) -> str | None:
        body = self.sequence(nodes, first=False, last=False)
        if body is None:
            return None if least else EMPTY
        return self._rules.repeat(body, least, None if most >= _UNBOUNDED else most)

    def _node(self, operation: str, argument: Any, first: bool, last: bool) -> str | None:
        if operation in _SINGLE:
            characters = self._characters(operation, argument)
            if any(high > low for low, high in characters):
                self._rules.spend(_CLASS_COST)
            return self._quoting.one_of(characters)
        if operation in _REPEATS:
            return self.repeat(*argument)
        if operation == "BRANCH":
            return either(self.sequence(nodes, first=first, last=last) for nodes in argument[1])
        if operation == "SUBPATTERN" and not (argument[1] or argument[2]):
            return self.sequence(argument[3], first=first, last=last)
        if operation == "AT" and first and str(argument) in _STARTS:
            self.anchors.add("start")
            return ""
        if operation == "AT" and last and str(argument) in _ENDS:
            self.anchors.add("end")
            return ""
        feature = _UNSUPPORTED.get(operation, "flags, conditions or possessive parts")
        raise ValueError(f"a pattern with {feature} cannot be enforced")

    def _characters(self, operation: str, argument: Any) -> Characters:
        match operation:
            case "LITERAL":
                return [(argument, argument)]
            case "NOT_LITERAL":
                return complement([(argument, argument)])
            case "RANGE":
                return [argument]
            case "CATEGORY":
                ranges = _CATEGORIES[str(argument).rpartition("_")[2]]
                return complement(ranges) if "_NOT_" in str(argument) else ranges
            case "IN":
                negated = str(argument[0][0]) == "NEGATE"
                members = (self._characters(str(o), a) for o, a in argument[negated:])
                outside = complement(span for member in members for span in member)
                return outside if negated else complement(outside)
        return self._dot
