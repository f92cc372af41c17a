"""Runs a template's patterns backwards: the text that a model would write to match one.

The first alternative is written. So is a part under `?`, but not a part under `*`.
"""

import re
from collections.abc import Mapping
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from ovserve.chat.parsing.delimiters import Delimiter

Nodes = Any
"""A pattern as `re` parses it: pairs of an operation and its argument."""

_SILENT = {"AT", "ASSERT", "ASSERT_NOT"}
_REPEATS = {"MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT"}


def parse_pattern(pattern: str, flags: int = 0) -> Nodes:
    try:
        return _parser.parse(pattern, flags)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"the pattern cannot be read: {error}") from None


def spell(delimiter: Delimiter | None, groups: Mapping[str, str] = {}) -> str:
    """Writes a delimiter, with `groups` in place of its named groups. Raises ValueError."""
    if delimiter is None:
        return ""
    if delimiter.literals:
        return delimiter.literals[0]
    nodes = parse_pattern(delimiter.source)
    numbers = nodes.state.groupdict
    return _spell(nodes, {numbers[name]: groups[name] for name in groups if name in numbers})


def _spell(nodes: Nodes, groups: Mapping[int, str]) -> str:
    return "".join(_spell_node(str(operation), argument, groups) for operation, argument in nodes)


def _spell_node(operation: str, argument: Any, groups: Mapping[int, str]) -> str:
    if operation in _SILENT:
        return ""
    if operation == "LITERAL":
        return chr(argument)
    if operation == "BRANCH":
        return _spell(argument[1][0], groups)
    if operation == "SUBPATTERN":
        return groups[argument[0]] if argument[0] in groups else _spell(argument[3], groups)
    if operation in _REPEATS:
        least, most, body = argument
        times: int = 1 if most == 1 else least
        return _spell(body, groups) * times if times else ""
    if operation == "IN":
        return _spell(argument[:1], groups)
    if operation == "CATEGORY" and str(argument) == "CATEGORY_SPACE":
        return " "
    raise ValueError("a delimiter's pattern leaves open what to write")
