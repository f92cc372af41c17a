"""Sets of characters, and how a string spells them."""

import json
from collections.abc import Iterable

from msgspec import Struct

from ovserve.chat.grammar.ebnf import Rules, either, escape, literal

Characters = list[tuple[int, int]]
"""Sorted, disjoint, inclusive ranges of code points."""

_LAST = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)
_NEED_ESCAPE = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]
_SHORT_ESCAPES = '"\\\b\f\n\r\t'
EVERYTHING: Characters = [(0, _LAST)]


def complement(ranges: Iterable[tuple[int, int]]) -> Characters:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return [*gaps, (start, _LAST)] if start <= _LAST else gaps


def without(characters: Characters, removed: Iterable[tuple[int, int]]) -> Characters:
    return complement([*complement(characters), *removed])


def _class(characters: Characters) -> str | None:
    missing = complement([*characters, _SURROGATES])
    # XGrammar's negated classes let all that is not ASCII through.
    if all(high < 0x80 for _, high in missing):
        return f"[^{_ranges(missing or [(0, 0)])}]"
    characters = without(characters, [_SURROGATES])
    return f"[{_ranges(characters)}]" if characters else None


def _ranges(characters: Characters) -> str:
    def spell(code: int) -> str:
        return chr(code) if code < 0x80 and chr(code).isalnum() else escape(code)

    return "".join(spell(a) if a == b else f"{spell(a)}-{spell(b)}" for a, b in characters)


class Quoting(Struct, frozen=True):
    """How strings are written: between marks, and either escaped as in JSON or raw."""

    open: str = ""
    close: str = ""
    escaped: bool = False
    terminator: str = ""
    """What a raw string cannot hold."""

    def one_of(self, characters: Characters) -> str | None:
        if not self.escaped:
            # Doing without its first character is the simple way to keep the terminator out.
            first = [(ord(c), ord(c)) for c in self.terminator[:1]]
            return _class(without(characters, first))
        escapes = [
            literal(json.dumps(character)[1:-1])
            for character in _SHORT_ESCAPES
            if any(low <= ord(character) <= high for low, high in characters)
        ]
        return either([_class(without(characters, _NEED_ESCAPE)), *escapes])

    def around(self, body: str) -> str:
        return f"{literal(self.open)} {body} {literal(self.close)}" if self.open else body

    def any_string(self, rules: Rules) -> str:
        if not self.escaped:
            return self.around(rules.text_without(self.terminator))
        hexadecimal = "[0-9a-fA-F]"
        low = f'"\\\\u" [dD] [c-fC-F] {hexadecimal} {hexadecimal}'
        code = (
            f"([0-9a-cA-CefEF] {hexadecimal} | [dD] [0-7]) {hexadecimal} {hexadecimal}"
            f" | [dD] [89abAB] {hexadecimal} {hexadecimal} {low}"
        )
        escaped = rules.add(f'["\\\\/bfnrt] | "u" ({code})')
        plain = _class(complement(_NEED_ESCAPE))
        # With the closing quote in the same rule, the engine can judge most tokens in advance.
        rest = rules.recursive(lambda rest: f'"\\"" | {plain} {rest} | "\\\\" {escaped} {rest}')
        return f'"\\"" {rest}'


JSON_STRINGS = Quoting('"', '"', escaped=True)
