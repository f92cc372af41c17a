"""A graph fails in two ways: its file is wrong, or one of its nodes raises."""

from asyncio import CancelledError
from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple

# A node that calls sys.exit(), or awaits something cancelled, fails like any other.
NODE_FAULTS = (Exception, SystemExit, CancelledError)


class GraphError(Exception):
    """A graph cannot run as written. The message gives the file, the node and a remedy."""


class NodeError(Exception):
    """A node raised `__cause__`."""

    def __init__(self, node: str, cause: BaseException) -> None:
        super().__init__(node, cause)
        self.node = node
        self.__cause__ = cause

    def __str__(self) -> str:
        cause = self.args[1]
        return f"node {self.node!r} failed: {type(cause).__name__}: {cause}"


class Place(NamedTuple):
    """Where something is written."""

    source: str
    node: str = ""

    def error(self, problem: str) -> GraphError:
        node = f"node {self.node!r}: " if self.node else ""
        message = f"{self.source}: {node}{problem}"
        return GraphError("".join(c if c.isprintable() else repr(c)[1:-1] for c in message))


def suggest(wrong: str, known: Iterable[str], otherwise: str = "") -> str:
    """A remedy for a name that is not among `known`."""
    by_lower_case = {name.lower(): name for name in known}
    if close := get_close_matches(wrong.lower()[:100], by_lower_case, n=1, cutoff=0.7):
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    if otherwise:
        return otherwise
    if by_lower_case:
        return f"Choose from: {', '.join(by_lower_case.values())}."
    return "Remove it."
