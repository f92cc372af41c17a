"""Turns one choice's output into text, reasoning and tool calls."""

import logging
from collections.abc import Callable, Mapping

from ovserve.chat.parsing.calls import read_call
from ovserve.chat.parsing.scanner import Chunk, Closed, Opened, Part, Scanner
from ovserve.chat.parsing.template import Field
from ovserve.types import Event, Reasoning, Request, Text, Tool, ToolCall

logger = logging.getLogger(__name__)

THINKING, CONTENT, TOOL_CALLS = "thinking", "content", "tool_calls"


def offered_tools(request: Request) -> tuple[Tool, ...]:
    """The tools that the model may call in this answer."""
    if isinstance(request.tool_choice, Tool):
        return (request.tool_choice,)
    if request.tool_choice == "none":
        return ()
    return request.tools + tuple(tool for message in request.messages for tool in message.tools)


class _Channel:
    """The text of one field. White space that only sets it off from markup is left out."""

    def __init__(self, join: str | None) -> None:
        self._join = join
        self._space: list[str] = []
        self._after_markup = False
        self.started = False

    def write(self, text: str) -> str:
        words = text.rstrip()
        if not words:
            self._space.append(text)
            return ""
        ready = "".join(self._space) + words if self._space else words
        self._space = [text[len(words) :]] if len(words) < len(text) else []
        if self._after_markup and not self.started:
            indent = len(ready) - len(ready.lstrip())
            ready = ready[ready.rfind("\n", 0, indent) + 1 :]
        elif self._after_markup and self._join is not None:
            ready = self._join + ready.lstrip()
        self._after_markup = False
        self.started = True
        return ready

    def meet_markup(self) -> None:
        self._after_markup = True

    def flush(self) -> str:
        space, self._space = self._space, []
        return "" if self._after_markup else "".join(space)


class Reader:
    def __init__(
        self,
        fields: Mapping[str, Field],
        request: Request,
        prefix: str,
        choice: int = 0,
        new_id: Callable[[], str] = str,
    ) -> None:
        """`prefix` is the part of the answer that the prompt already holds."""
        self._request = request
        self._choice = choice
        self._new_id = new_id
        self._schemas = {tool.name: tool.parameters for tool in offered_tools(request)}
        self._scanner = Scanner(fields.values())
        self._channels = {
            name: _Channel(fields[name].join if name in fields else None)
            for name in (THINKING, CONTENT)
        }
        self.calls = 0
        self.reasoning_tokens = 0
        self._uncounted_tokens = 0
        self._prompt_characters = 0
        self._events: list[Event] = []

        parts = self._scanner.feed(prefix)
        self.has_thought = any(part.field and part.field.name == THINKING for part in parts)
        for part in parts:
            if not (isinstance(part, Closed) and part.field.name == TOOL_CALLS):
                self._take(part)
        for channel in self._channels.values():
            channel.flush()
        self._prompt_characters = self._scanner.held
        self.is_fresh = not prefix
        """Whether the prompt holds nothing of the answer."""

    @property
    def region(self) -> str | None:
        """The name of the field that the next text belongs to."""
        return self._scanner.field.name if self._scanner.field else None

    @property
    def has_answered(self) -> bool:
        return self._channels[CONTENT].started

    def feed(self, text: str, tokens: int) -> list[Event]:
        self._events = []
        self._uncounted_tokens += tokens
        if (constraint := self._request.constraint) and constraint.kind != "structural_tag":
            # Whatever looks like markup in a constrained answer is part of that answer.
            text = self._feed_until_answered(text)
        self._take_all(self._scanner.feed(text))
        return self._events

    def finish(self, *, cut: bool) -> list[Event]:
        self._events = []
        self._take_all(self._scanner.finish(cut=cut, drop_held=cut and bool(self._schemas)))
        for name, channel in self._channels.items():
            self._send(name, channel.flush())
        return self._events

    def _feed_until_answered(self, text: str) -> str:
        parts: list[Part] = []
        used = 0
        while used < len(text) and not self.has_answered:
            for part in self._scanner.feed(text[used]):
                self._take(part)
                parts.append(part)
            used += 1
        if self.has_answered:
            self._scanner.open_no_more()
        self._count(parts, unread=len(text) - used)
        return text[used:]

    def _take_all(self, parts: list[Part]) -> None:
        for part in parts:
            self._take(part)
        self._count(parts)

    def _count(self, parts: list[Part], unread: int = 0) -> None:
        """Tokens that straddle the edge of a thought are shared out by characters."""
        total, thought = unread, 0
        for part in parts:
            total += len(part.text)
            if part.field and part.field.name == THINKING:
                thought += len(part.text)
        if total:
            self.reasoning_tokens += round(self._uncounted_tokens * thought / total)
            self._uncounted_tokens = 0

    def _take(self, part: Part) -> None:
        text = part.text
        if self._prompt_characters:
            text = text[self._prompt_characters :]
            self._prompt_characters -= len(part.text) - len(text)
        if part.field is None:
            return
        name = part.field.name
        if name == TOOL_CALLS and not self._schemas:
            self._send(CONTENT, self._channels[CONTENT].write(text))
        elif isinstance(part, Chunk):
            if name != TOOL_CALLS:
                self._send(name, self._channels[name].write(text))
        elif isinstance(part, Opened):
            for channel in self._channels.values():
                channel.meet_markup()
        elif name == TOOL_CALLS:
            self._call(part)
        elif part.text:
            self._channels[name].meet_markup()

    def _send(self, name: str, text: str) -> None:
        if not text:
            return
        if name == CONTENT:
            self._events.append(Text(text, self._choice))
        elif self._request.include_reasoning:
            self._events.append(Reasoning(text, self._choice))

    def _call(self, region: Closed) -> None:
        if region.error:
            logger.warning("Dropped a malformed tool call: %s", region.error)
            return
        for value in region.value if isinstance(region.value, list) else [region.value]:
            try:
                name, arguments = read_call(value, region.field.content, self._schemas)
            except ValueError as error:
                logger.warning("Dropped a malformed tool call: %s", error)
                continue
            if self.calls and not self._request.parallel_tool_calls:
                logger.warning("Dropped a second tool call, as parallel_tool_calls is false")
                continue
            self.calls += 1
            self._events.append(ToolCall(self._new_id(), name, arguments, self._choice))
