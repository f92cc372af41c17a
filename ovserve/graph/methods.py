"""Gives one shape to the four forms of a calculator's method."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Executor
from contextlib import aclosing
from inspect import isawaitable, isgenerator
from typing import Any

from ovserve.graph.ports import Packet

Packets = AsyncGenerator[Any, None]
_END = object()


def packets_of(result: Any) -> Packets:
    """What a method sends, given what calling it returned."""
    return result if isinstance(result, AsyncGenerator) else _packets_of(result)


async def packets_from_thread(method: Callable[[], Any], threads: Executor) -> Packets:
    """Calls a plain method in a thread, or each step of a generator."""
    in_thread = asyncio.get_running_loop().run_in_executor
    result = await in_thread(threads, _call_for_future, method)
    if not isgenerator(result):
        async with aclosing(packets_of(result)) as packets:
            async for packet in packets:
                yield packet
        return
    try:
        while (packet := await in_thread(threads, next, result, _END)) is not _END:
            yield packet
    finally:
        if result.gi_suspended:
            await in_thread(threads, result.close)


def check_packet(packet: object) -> Packet:
    if not isinstance(packet, Packet):
        raise TypeError(
            f"it sent a bare {type(packet).__name__}; call an output port to make a packet, "
            "as in `yield self.out(value)`"
        )
    return packet


def _call_for_future(method: Callable[[], Any]) -> Any:
    try:
        return method()
    except StopIteration as error:  # A future cannot hold this one, and would never finish.
        raise RuntimeError("it raised StopIteration") from error


async def _packets_of(result: Any) -> Packets:
    if isawaitable(result):
        result = await result
    if isgenerator(result):
        try:
            for packet in result:
                yield packet
        finally:
            result.close()
    elif result is not None:
        yield result
