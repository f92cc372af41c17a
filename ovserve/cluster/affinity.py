"""Which replica should answer a request. No I/O and no Ray.

A later turn of a conversation begins with the whole of an earlier request. So only whole requests
are remembered, and conversations that merely share a system prompt are strangers to each other.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import count, islice
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from ovserve.types import Payload

Replica = TypeVar("Replica", bound=Hashable)

REMEMBERED_REQUESTS = 200_000
# A replica is overloaded past this multiple of the lightest one's requests, plus this many.
OVERLOAD_FACTOR = 1.25
OVERLOAD_SLACK = 4
_PROMPT_PIECE_CHARACTERS = 64
_MOST_PIECES = 4096


class Trail(Struct, frozen=True):
    """What a request has in common with others."""

    prefixes: tuple[int, ...] = ()
    """A hash of each longer beginning of its conversation. The last is of the whole."""
    adapter: str = ""


class _Fields(Struct):
    lora_adapter: Any = None
    system: Any = None
    instructions: Any = None
    messages: Any = None
    input: Any = None
    prompt: Any = None


def read_trail(payload: Payload, adapters: Collection[str] = ()) -> Trail:
    """Never raises: the replica will tell the client what is wrong with a body."""
    try:
        fields = msgspec.json.decode(payload.body, type=_Fields)
        adapter = _text(fields.lora_adapter) or payload.model
        adapter = adapter if adapter in adapters else ""
        prefix = hash((adapter, _text(fields.system), _text(fields.instructions)))
        prefixes = []
        for piece in islice(_pieces(payload.operation, fields), _MOST_PIECES):
            prefix = hash((prefix, piece))
            prefixes.append(prefix)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return Trail()
    return Trail(tuple(prefixes), adapter)


def _pieces(operation: str, fields: _Fields) -> Iterator[str]:
    if operation == "completions":
        # A short last piece is left out, since the next turn will have made it longer.
        prompt, size = _text(fields.prompt), _PROMPT_PIECE_CHARACTERS
        yield from (prompt[end - size : end] for end in range(size, len(prompt) + 1, size))
    elif operation in ("chat/completions", "messages", "responses"):
        turns = fields.messages or fields.input or []
        yield from map(_text, turns if isinstance(turns, list) else [turns])


def _text(value: object) -> str:
    """Only the words: clients change a message's form, and move cache marks, between turns."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "".join(map(_text, value))
    if isinstance(value, dict):
        return _text(value.get("content") or value.get("text") or value.get("output"))
    return ""


def _adapter_key(trail: Trail) -> list[int]:
    return [hash(trail.adapter)] if trail.adapter else []


class Affinity(Generic[Replica]):
    def __init__(self, capacity: int = REMEMBERED_REQUESTS) -> None:
        self._capacity = capacity
        self._homes: OrderedDict[int, Replica] = OrderedDict()
        self._requests: dict[str, Replica] = {}
        self._loads: Counter[Replica] = Counter()
        self._last_used: dict[Replica, int] = {}
        self._clock = count(1)

    def choose(self, trail: Trail, replicas: Sequence[Replica]) -> Replica:
        """The conversation's replica, else the adapter's, else the least busy."""
        lightest = min(replicas, key=lambda r: (self._loads[r], self._last_used.get(r, 0)))
        limit = self._loads[lightest] * OVERLOAD_FACTOR + OVERLOAD_SLACK
        present = set(replicas)
        for key in (*reversed(trail.prefixes), *_adapter_key(trail)):
            home = self._homes.get(key)
            if home is not None and home in present and self._loads[home] < limit:
                return home
        return lightest

    def begin(self, request: str, trail: Trail, replica: Replica) -> None:
        """A request that has already begun moves to this replica."""
        self.end(request)
        self._requests[request] = replica
        self._loads[replica] += 1
        self._last_used[replica] = next(self._clock)
        for key in (*trail.prefixes[-1:], *_adapter_key(trail)):
            self._homes[key] = replica
            self._homes.move_to_end(key)
        while len(self._homes) > self._capacity:
            self._homes.popitem(last=False)

    def end(self, request: str) -> None:
        if request in self._requests:
            replica = self._requests.pop(request)
            self._loads[replica] -= 1
            if not self._loads[replica]:
                del self._loads[replica]

    def keep_only(self, replicas: Collection[Replica]) -> None:
        self._last_used = {r: used for r, used in self._last_used.items() if r in replicas}
