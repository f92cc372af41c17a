"""Reads `python-call-list` content: `[weather(city="Oslo"), clock()]`."""

import json
import math
from collections.abc import Callable
from typing import Any, TypeVar

import regex

Item = TypeVar("Item")

MAX_DEPTH = 100
MAX_INTEGER = 2**53 - 1

_SPACE = regex.compile(r"[ \t\r\n]*")
_NAME = regex.compile(r"[A-Za-z_]\w*(?:[-.]\w+)*", regex.ASCII)
_NUMBER = regex.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_STRING = regex.compile(r""""(?:[^"\\\r\n]++|\\.)*+"|'(?:[^'\\\r\n]++|\\.)*+'""")
_ESCAPE_OR_QUOTE = regex.compile(r'\\.|"')
_AS_IN_JSON = {"\\'": "'", '"': '\\"'}
_CONSTANTS = {"True": True, "False": False, "None": None}
_CONSTANTS |= {"true": True, "false": False, "null": None}


def read_call_list(text: str) -> list[dict[str, Any]]:
    reader = _Reader(text)
    reader.expect("[")
    calls = reader.items(reader.call, "]")
    if reader.peek():
        raise reader.error("the end")
    return calls


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0

    def error(self, expected: str) -> ValueError:
        return ValueError(f"expected {expected} at character {self._position}")

    def peek(self) -> str:
        """The next character that is not white space."""
        space = _SPACE.match(self._text, self._position)
        assert space is not None
        self._position = space.end()
        return self._text[self._position : self._position + 1]

    def accept(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def expect(self, character: str) -> None:
        if not self.accept(character):
            raise self.error(repr(character))

    def take(self, pattern: regex.Pattern[str], what: str) -> str:
        self.peek()
        match = pattern.match(self._text, self._position)
        if match is None:
            raise self.error(what)
        self._position = match.end()
        return match[0]

    def items(self, read: Callable[[], Item], closer: str) -> list[Item]:
        items: list[Item] = []
        while not self.accept(closer):
            if items:
                self.expect(",")
            items.append(read())
        return items

    def members(self, key: Callable[[], str], link: str, closer: str, depth: int) -> dict[str, Any]:
        def member() -> tuple[str, Any]:
            name = key()
            self.expect(link)
            return name, self.value(depth)

        pairs = self.items(member, closer)
        members = dict(pairs)
        if len(members) < len(pairs):
            raise self.error("distinct keys")
        return members

    def call(self) -> dict[str, Any]:
        name = self.name()
        self.expect("(")
        return {"name": name, "arguments": self.members(self.name, "=", ")", depth=0)}

    def name(self) -> str:
        return self.take(_NAME, "a name")

    def value(self, depth: int) -> Any:
        first = self.peek()
        if first in ("[", "{") and depth == MAX_DEPTH:
            raise self.error(f"at most {MAX_DEPTH} levels of nesting")
        if self.accept("["):
            return self.items(lambda: self.value(depth + 1), "]")
        if self.accept("{"):
            return self.members(self.string, ":", "}", depth + 1)
        if first in ("'", '"'):
            return self.string()
        if first == "-" or first.isdigit():
            return self.number()
        word = self.take(_NAME, "a value")
        if word not in _CONSTANTS:
            raise self.error("a value")
        return _CONSTANTS[word]

    def number(self) -> float:
        number: float = json.loads(self.take(_NUMBER, "a number"))
        if abs(number) > MAX_INTEGER if isinstance(number, int) else math.isinf(number):
            raise self.error("a smaller number")
        return number

    def string(self) -> str:
        body = self.take(_STRING, "a string")[1:-1]
        body = _ESCAPE_OR_QUOTE.sub(lambda match: _AS_IN_JSON.get(match[0], match[0]), body)
        text: str = json.loads(f'"{body}"', strict=False)
        text.encode()  # A lone surrogate raises here.
        return text
