"""The built-in descriptions of model output: one file in `families/` each."""

from functools import cache, cached_property
from importlib.resources import files
from typing import Any

import msgspec
from msgspec import Struct

from ovserve.chat.parsing.template import Template, load_template


class Family(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, dict=True):
    """A `response_template`, and the few facts that its language has no words for."""

    name: str
    source: dict[str, Any] = msgspec.field(name="template")
    rank: int = 0
    """Of the families that a chat template matches, the lowest rank is chosen."""
    detect: tuple[tuple[str, ...], ...] = ()
    """A chat template matches if it holds all the strings of any one row."""
    aliases: tuple[str, ...] = ()
    separator: str | None = None
    """What the model writes between two calls. Unset: nothing, or a line break."""
    parallel: bool = True
    triggers: tuple[str, ...] = ()
    """Text that holds none of these cannot lead into a call. Unset: the opener's first word."""

    @cached_property
    def template(self) -> Template:
        return load_template(self.source, needs_anchor=False)

    def matches(self, chat_template: str) -> bool:
        return any(all(text in chat_template for text in row) for row in self.detect)


@cache
def families() -> tuple[Family, ...]:
    """In order of rank."""
    found = []
    for file in (files(__package__) / "families").iterdir():
        facts = msgspec.toml.decode(file.read_bytes())
        found.append(msgspec.convert({**facts, "name": file.name.removesuffix(".toml")}, Family))
    return tuple(sorted(found, key=lambda family: family.rank))
