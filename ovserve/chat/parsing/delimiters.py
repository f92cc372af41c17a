"""Finds a delimiter in text that is still arriving."""

from collections.abc import Sequence

import regex

Match = regex.Match[str]


class Delimiter:
    """Alternative literals, or a pattern."""

    def __init__(self, pattern: str, literals: Sequence[str] = ()) -> None:
        self.source = pattern
        self.literals = tuple(literals)
        self.pattern = regex.compile(pattern, regex.DOTALL)
        # A partial search prefers any whole match to an earlier or longer partial one. This
        # pattern has no whole match, so it reports where an attempt first ran out of text.
        self._starved = regex.compile(f"(?>{pattern})(?!)", regex.DOTALL)

    @classmethod
    def of(cls, *literals: str) -> "Delimiter":
        longest_first = sorted(literals, key=len, reverse=True)
        return cls("|".join(map(regex.escape, longest_first)), literals)

    def find(self, text: str, start: int) -> tuple[int, Match | None]:
        """Where the delimiter may first begin, and its match if no later text can change it."""
        match = self.pattern.search(text, start, partial=True)
        if match is None:
            return len(text), None
        if match.partial:
            return match.start(), None
        starved = self._starved.search(text, start, partial=True)
        if starved and starved.start() <= match.start():
            return starved.start(), None
        if self.literals or self._outlasts_the_end(match, text):
            return match.start(), match
        return match.start(), None

    def _outlasts_the_end(self, match: Match, text: str) -> bool:
        """False for a match that leans on `$`, `\\b` or the like at the end of the text so far."""
        if match.end() == len(text):
            return False
        again = self.pattern.match(text + "\0", match.start())
        return again is not None and again.regs == match.regs

    def involves(self, marker: str) -> bool:
        """Whether a special token may be part of this delimiter."""
        if self.literals:
            return any(marker in literal for literal in self.literals)
        if marker in self.source.replace("\\", ""):
            return True
        return self.pattern.fullmatch(marker, partial=True) is not None
