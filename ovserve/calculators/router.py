"""The node that chooses a model for each request."""

from collections.abc import Iterator

from msgspec import Struct

from ovserve.graph import Calculator, Input, Output, Packet
from ovserve.types import Request
from ovserve.types.generation import Count

_CHARACTERS_PER_TOKEN = 4


class RouteOptions(Struct, frozen=True, kw_only=True):
    max_small_characters: Count = 200


class RouteCalculator(Calculator):
    """Sends a short, plain request to SMALL, and any other to LARGE."""

    options: RouteOptions
    request = Input(Request)
    small = Output(Request)
    large = Output(Request)

    def process(self) -> Iterator[Packet]:
        request = self.request.value
        is_short = _characters(request) <= self.options.max_small_characters
        is_plain = not request.tools and request.constraint is None
        yield self.small(request) if is_short and is_plain else self.large(request)


def _characters(request: Request) -> int:
    return sum(len(message.text) for message in request.messages) + sum(
        len(prompt) * (1 if isinstance(prompt, str) else _CHARACTERS_PER_TOKEN)
        for prompt in request.prompts
    )
