"""Splits output into a template's regions as it arrives, in time linear in its length."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from msgspec import Struct

from ovserve.chat.parsing.contents import JSON, Json, PythonCallList, Quote
from ovserve.chat.parsing.delimiters import Delimiter, Match
from ovserve.chat.parsing.template import Field

# These bound how often a character can be looked at.
MAX_DELIMITER = 512
MAX_RECOVERIES = 16
_LOOK_BEHIND = 64
_SLICE = 256


class Opened(Struct):
    field: Field
    text: str


class Chunk(Struct):
    field: Field | None
    """None outside every region."""
    text: str


class Closed(Struct):
    field: Field
    text: str
    value: Any = None
    error: str | None = None
    """Why the region has no value."""


Part = Opened | Chunk | Closed
Watch = list[tuple[Delimiter, Field | Quote | None]]
"""Delimiters, each with what it opens. None stands for a closer or an escape."""


class Scanner:
    def __init__(self, fields: Iterable[Field]) -> None:
        fields = sorted(fields, key=lambda field: field.name)
        self._implicit = next((field for field in fields if field.open is None), None)
        self._openers: Watch = [(field.open, field) for field in fields if field.open]
        self._buffer = ""
        self._position = 0
        self._recoveries = 0
        self._stalled = False
        self._parts: list[Part] = []
        self._enter(self._implicit)

    @property
    def held(self) -> int:
        """How many characters may yet turn out to be a delimiter."""
        return len(self._buffer) - self._position

    def feed(self, text: str) -> list[Part]:
        self._parts = []
        self._read(text)
        return self._parts

    def finish(self, *, cut: bool = False, drop_held: bool = False) -> list[Part]:
        """Ends the output. `cut` says that the model did not end it itself."""
        self._parts = []
        while True:
            recoveries = self._recoveries
            while match := self._next_final(cut):
                self._act(*match)
            if drop_held:
                self._position = len(self._buffer)
            self._pass(len(self._buffer))
            self._close(None, cut=cut)
            if recoveries == self._recoveries:
                return self._parts

    def open_no_more(self) -> None:
        self._openers = []
        self._watch = self._watched()

    def _enter(self, field: Field | None, opener: Match | None = None) -> None:
        self.field = field
        self._body: list[str] = []
        self._captures = _captures(opener)
        self._quote: Quote | None = None
        self._watch = self._watched()

    def _watched(self) -> Watch:
        field, quote = self.field, self._quote
        if quote:
            return [(delimiter, None) for delimiter in (quote.escape, quote.close) if delimiter]
        watch = list(self._openers) if field is self._implicit else []
        if field and field.close:
            watch.append((field.close, None))
            if field.open and self._recoveries < MAX_RECOVERIES:
                watch += [(quote.open, quote) for quote in field.content.quotes]
        return watch

    def _read(self, text: str) -> None:
        for start in range(0, len(text), _SLICE):
            if self._position > 2 * _LOOK_BEHIND:
                self._buffer = self._buffer[self._position - _LOOK_BEHIND :]
                self._position = _LOOK_BEHIND
            self._buffer += text[start : start + _SLICE]
            while match := self._next():
                self._act(*match)

    def _next(self) -> tuple[Match, Field | Quote | None] | None:
        """The next delimiter, once it is certain. Passes on the text that cannot be one."""
        buffer = self._buffer
        undecided = len(buffer)
        found = []
        for delimiter, opens in self._watch:
            start, match = delimiter.find(buffer, self._search_start())
            while match is None and len(buffer) - start > MAX_DELIMITER:
                start, match = delimiter.find(buffer, len(buffer) - MAX_DELIMITER // 2)
            if match:
                found.append((match, opens))
            elif start < undecided:
                undecided = start
        if found and (first := min(found, key=_precedence))[0].start() < undecided:
            return first
        self._pass(undecided)
        return None

    def _next_final(self, cut: bool) -> tuple[Match, Field | Quote | None] | None:
        found = []
        for delimiter, opens in self._watch:
            start = self._search_start()
            match = delimiter.pattern.search(self._buffer, start)
            at_the_end = match is not None and match.start() == len(self._buffer)
            if match and start <= len(self._buffer) and not (cut and at_the_end):
                found.append((match, opens))
        return min(found, key=_precedence, default=None)

    def _search_start(self) -> int:
        # After a region of no width, the same delimiters would match in the same place for ever.
        return self._position + (self._stalled and self.field is self._implicit)

    def _pass(self, end: int) -> None:
        """Gives the text up to `end` to the current region."""
        if end > self._position:
            text = self._buffer[self._position : end]
            self._position = end
            self._stalled = False
            self._body.append(text)
            self._parts.append(Chunk(self.field, text))

    def _act(self, match: Match, opens: Field | Quote | None) -> None:
        if self._quote or isinstance(opens, Quote):
            self._pass(match.end())
            if self._quote is None or match.re is self._quote.close.pattern:
                self._quote = opens if isinstance(opens, Quote) else None
                self._watch = self._watched()
            return
        self._pass(match.start())
        self._position = match.end()
        if opens:
            self._close(None)
            self._enter(opens, match)
            self._parts.append(Opened(opens, match[0]))
            self._stalled = not match[0]
        else:
            self._stalled = not match[0] and (self._stalled or self.field is self._implicit)
            self._close(match)

    def _close(self, closer: Match | None, *, cut: bool = False) -> None:
        field, body = self.field, "".join(self._body)
        captures = self._captures | _captures(closer)
        text = closer[0] if closer else ""
        self._enter(self._implicit)
        if field is None or not (field.open or body or text):
            return
        closed = _closed(field, body, captures, text, cut)
        if closed.error and field.open and self._recoveries < MAX_RECOVERIES:
            recovery = _recover(field, body, captures, unclosed=not text, cut=cut)
            if recovery:
                closed, end = recovery
                self._parts.append(closed)
                self._rewind(body[:end], body[end:] + text)
                return
        self._parts.append(closed)

    def _rewind(self, before: str, again: str) -> None:
        again += self._buffer[self._position :]
        self._recoveries += 1
        self._buffer = before[-_LOOK_BEHIND:]
        self._position = len(self._buffer)
        self._read(again)


def _precedence(found: tuple[Match, object]) -> tuple[int, int]:
    """The earliest, then the longest. On a tie `min` keeps the order of the watch."""
    return found[0].start(), -found[0].end()


def _captures(match: Match | None) -> dict[str, str]:
    groups = match.groupdict() if match else {}
    return {name: text for name, text in groups.items() if text is not None}


def _closed(field: Field, body: str, captures: dict[str, str], closer: str, cut: bool) -> Closed:
    # Half of a list of tags or lines still parses, as a call that lacks arguments.
    if cut and not isinstance(field.content, Json | PythonCallList):
        return Closed(field, closer, error="it was cut short")
    try:
        return Closed(field, closer, field.value(body, captures))
    except ValueError as error:
        return Closed(field, closer, error="it was cut short" if cut else str(error))


def _recover(
    field: Field, body: str, captures: dict[str, str], *, unclosed: bool, cut: bool
) -> tuple[Closed, int] | None:
    """Finds where a malformed region should have ended, so that what follows is not lost."""
    if unclosed and isinstance(field.content, Json):
        with suppress(ValueError, RecursionError):
            _, end = JSON.raw_decode(body, len(body) - len(body.lstrip()))
            if body[end:].strip():
                return _closed(field, body[:end], captures, "", cut=False), end
    if cut:
        # A delimiter here may well be inside an argument that was going to end properly.
        return None
    ends = []
    if field.close and (closer := field.close.pattern.search(body)):
        ends.append(closer.span())
    if field.open and (opener := field.open.pattern.search(body, 1)):
        ends.append((opener.start(), opener.start()))
    start, end = min(ends, default=(len(body), len(body)))
    if start == len(body):
        return None
    return _closed(field, body[:start], captures, body[start:end], cut=False), end
