"""Finds out what a template leaves out, by tagging each part of a conversation."""

import re
import secrets

from msgspec.structs import replace

from ovserve.chat.renderers.conversation import Conversation, parse_arguments, to_json
from ovserve.types import Message, ToolCall

_PREFIX = f"{secrets.randbelow(10**12):012}"
_TAG = re.compile(rf"{_PREFIX}\d{{7}}")


class Tracer:
    def __init__(self, conversation: Conversation) -> None:
        self._parts: dict[str, str] = {}
        self.tagged = Conversation(
            tuple(self._message(*numbered) for numbered in enumerate(conversation.messages)),
            tuple(
                replace(tool, name=tool.name + self._tag("tools")) for tool in conversation.tools
            ),
            tuple(
                {
                    key: value + self._tag("documents") if key == _body_key(document) else value
                    for key, value in document.items()
                }
                for document in conversation.documents
            ),
        )

    def first_missing(self, rendered: str) -> str | None:
        """The name of a part of the request that `rendered` lacks."""
        found = set(_TAG.findall(rendered))
        return next((part for tag, part in self._parts.items() if tag not in found), None)

    def _tag(self, part: str) -> str:
        tag = f"{_PREFIX}{len(self._parts):07}"
        self._parts[tag] = part
        return tag

    def _message(self, index: int, message: Message) -> Message:
        """Reasoning gets no tag: templates drop past reasoning on purpose."""
        part = f"messages[{index}]"
        text = message.text
        return replace(
            message,
            content=text + self._tag(part) if text.strip() else text,
            tool_calls=tuple(self._call(call, f"{part}.tool_calls") for call in message.tool_calls),
        )

    def _call(self, call: ToolCall, part: str) -> ToolCall:
        parsed = parse_arguments(call.arguments)
        tag = self._tag(part)
        arguments = call.arguments + tag if parsed is None else to_json(parsed | {"tag": tag})
        return ToolCall(call.id, call.name + self._tag(part), arguments)


def _body_key(document: dict[str, object]) -> str | None:
    """The key of its longest text."""
    lengths = {key: len(value) for key, value in document.items() if isinstance(value, str)}
    return max(lengths, key=lengths.__getitem__, default=None)
