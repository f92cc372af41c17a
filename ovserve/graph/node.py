"""One node within one run: open, process, close."""

import logging
from collections.abc import Callable, Generator
from copy import copy
from inspect import isasyncgen, isasyncgenfunction, isawaitable, isgeneratorfunction
from time import perf_counter
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from ovserve.graph.calculator import Calculator, overrides
from ovserve.graph.calls import PACKETS_PER_TURN, AsyncCall
from ovserve.graph.errors import NodeError
from ovserve.graph.inbox import make_inbox
from ovserve.graph.instances import set_ports, set_side_inputs
from ovserve.graph.methods import check_packet, packets_from_thread
from ovserve.graph.plan import NodePlan
from ovserve.graph.ports import Packet, SideOutput
from ovserve.graph.streams import Inlet, Outlet, Writer
from ovserve.graph.timestamps import DONE, POST_STREAM, PRE_STREAM

if TYPE_CHECKING:
    from ovserve.graph.scheduler import Scheduler

logger = logging.getLogger(__name__)

WAITING, OPENING, RUNNING, CLOSING, CLOSED = range(5)


class Node(Writer):
    def __init__(
        self, plan: NodePlan, prototype: Calculator, scheduler: "Scheduler", bit: int, limit: int
    ) -> None:
        super().__init__(scheduler, bit)
        self.plan = plan
        self.inlets = [Inlet(link, self, limit) for link in plan.inputs]
        self.outlets = [Outlet(link, self) for link in plan.outputs]
        self.inbox = make_inbox(plan, self.inlets)
        self.calculator = copy(prototype)
        set_ports(self.calculator, plan.inputs, self.inlets)
        set_ports(self.calculator, plan.outputs, self.outlets)

        self.phase = WAITING
        self.aborted = False
        self.now = 0
        """The timestamp of the latest call."""
        self.generator: Generator[Any, None, None] | None = None
        """A call that is suspended at a `yield`."""
        self.calls: list[AsyncCall] = []
        self.keeps_order = plan.max_in_flight > 1 and len(plan.groups) == 1
        """Overlapping calls send their packets in the order of their timestamps."""
        self._passed = PRE_STREAM
        self._source_bounds: list[int] = []

        self.first_start = self.last_end = self.busy_seconds = 0.0
        self.process_calls = 0

    def step(self) -> None:
        """Does the next thing that the node can do, if there is one."""
        if self.aborted:
            self._wind_down()
        elif self.generator is not None:
            if not self.full_queues:
                self.scheduler.ready |= self.bit
                self._resume(self.generator, perf_counter())
        elif self.phase == RUNNING and self.inlets:
            self._process_inputs()
        elif self.calls:
            self._wake_calls()
        elif self.phase == RUNNING:
            self._process_source()
        elif self.phase == WAITING:
            self._open()
        elif self.phase == CLOSING:
            self._finish()

    def emit(self, packet: Packet, now: int) -> None:
        if type(packet) is not Packet:
            check_packet(packet)
        port = packet.port
        if self.aborted or not port.connected:
            return
        if type(port) is Outlet:
            port.send(packet.value, packet.timestamp, now)
        elif isinstance(port, SideOutput):
            self.scheduler.set_side_packet(port.name, packet.value)
        else:
            raise TypeError("it kept an output port from `load`; use the one on `self`")

    def fail(self, error: BaseException) -> None:
        if self.aborted:
            logger.warning("node %r failed while it was stopped", self.plan.name, exc_info=error)
            self.scheduler.ready |= self.bit
        else:
            self.scheduler.abort(NodeError(self.plan.name, error))

    def abort(self) -> None:
        if not self.aborted and self.phase != CLOSED:
            self.aborted = self.calculator.aborted = True
            self.scheduler.ready |= self.bit
            for inlet in self.inlets:
                inlet.discard()

    def method_returned(self) -> None:
        if self.phase == OPENING:
            self.phase = RUNNING

    def end_async_call(self, call: AsyncCall) -> None:
        self.calls.remove(call)
        self.scheduler.ready |= self.bit

    def snapshot(self) -> Callable[[], None]:
        """A function that puts this call's packets back on the ports."""
        calculator, now = self.calculator, self.now
        values = [(inlet, inlet.value) for inlet in self.inlets]

        def restore() -> None:
            calculator.timestamp = now
            for inlet, value in values:
                inlet.value = value

        return restore

    def _open(self) -> None:
        side_packets = self.scheduler.side_packets
        for link in self.plan.side_inputs:
            if link.name in self.scheduler.awaited_side_packets:
                return
            optional = getattr(self.calculator, link.attribute).optional
            if link.name not in side_packets and not optional:
                raise LookupError(f"the side packet {link.name!r} was not supplied")
        set_side_inputs(self.calculator, self.plan.side_inputs, side_packets)
        self.phase = OPENING
        self._call_once("open")

    def _process_inputs(self) -> None:
        if self.calls:
            self._wake_calls()
            if len(self.calls) >= self.plan.max_in_flight:
                return
        inbox = self.inbox
        timestamp = None if self.plan.closes_early and inbox.finished() else inbox.peek()
        if timestamp is not None and not self.full_queues:
            inbox.take(timestamp)
            self.now = self.calculator.timestamp = timestamp
            if timestamp == PRE_STREAM and len(self.inlets) > 1:
                self.now += 1  # A header would end the outputs before the other inputs' packets.
            if self._passed <= timestamp < POST_STREAM:
                self._passed = timestamp + 1
            self._process()
            if self.generator is not None or self.aborted:
                return
            timestamp = inbox.peek()
            if timestamp is not None:
                self.scheduler.ready |= self.bit
        if self.calls:
            return
        self._pass_on_bounds()
        may_finish = inbox.horizon == DONE or self.plan.closes_early
        if may_finish and timestamp is None and inbox.finished():
            self._close()

    def _process_source(self) -> None:
        """A generator is called once. Any other `process` repeats until it returns None."""
        bounds = [outlet.bound for outlet in self.outlets]
        moved, process = bounds != self._source_bounds, self.calculator.process
        yields = isgeneratorfunction(process) or isasyncgenfunction(process)
        if min(bounds, default=DONE) == DONE or (self.process_calls and (yields or not moved)):
            self._close()
        elif not self.full_queues:
            self._source_bounds = bounds
            self._process()
            self.scheduler.ready |= self.bit

    def _process(self) -> None:
        start = perf_counter()
        if not self.process_calls:
            self.first_start = start
        self.process_calls += 1
        if self.calculator.blocking:
            packets = packets_from_thread(self.calculator.process, self.calculator._threads)
            self.calls.append(AsyncCall(self, packets, interruptible=False))
        else:
            self._follow(self.calculator.process(), start)

    def _call_once(self, method: str) -> None:
        self.scheduler.ready |= self.bit
        if not overrides(self.plan.cls, method):
            self.method_returned()
            return
        start = perf_counter()
        self.first_start = self.first_start or start
        self._follow(getattr(self.calculator, method)(), start)

    def _follow(self, result: Any, start: float) -> None:
        """Takes what a method returned as far as it can go now."""
        if type(result) is GeneratorType:
            self.generator = result
            self._resume(result, start)
        elif result is None or type(result) is Packet or not _needs_task(result):
            if result is not None:
                self.emit(result, self.now)
            self.last_end = end = perf_counter()
            self.busy_seconds += end - start
            self.method_returned()
        else:
            self.calls.append(AsyncCall(self, result, interruptible=self.phase != CLOSING))

    def _resume(self, generator: Generator[Any, None, None], start: float) -> None:
        allowed = PACKETS_PER_TURN
        for packet in generator:
            self.emit(packet, self.now)
            allowed -= 1
            if not allowed or (self.full_queues and not self.aborted):
                self.scheduler.ready |= self.bit
                break
        else:
            self.generator = None
            self.method_returned()
        self.last_end = end = perf_counter()
        self.busy_seconds += end - start

    def _wake_calls(self) -> None:
        if not self.full_queues:
            for call in self.calls:
                call.wake()

    def _pass_on_bounds(self) -> None:
        offset = self.calculator.timestamp_offset
        if offset is None:
            return
        bound = self.inbox.horizon
        if bound < self._passed or bound >= POST_STREAM:
            bound = self._passed
        if bound > PRE_STREAM:
            bound += offset
            for outlet in self.outlets:
                if bound > outlet.bound:
                    outlet.bound = bound
                    self.scheduler.ready |= outlet.bound_watcher_bits

    def _close(self) -> None:
        self.phase = CLOSING
        for inlet in self.inlets:
            inlet.discard()
            inlet.value = None
        self._call_once("close")

    def _wind_down(self) -> None:
        if self.phase == CLOSED:
            return
        # A `close` that has begun runs to its end, since it may be releasing something.
        if self.phase == CLOSING:
            for call in self.calls:
                call.wake()
            if self.generator is not None:
                self.scheduler.ready |= self.bit
                self._resume(self.generator, perf_counter())
        else:
            for call in self.calls:
                call.stop()
            if self.generator is not None:
                generator, self.generator = self.generator, None
                generator.close()
        if self.calls or self.generator is not None:
            return
        if self.phase == RUNNING:
            self._close()
        else:
            self._finish()

    def _finish(self) -> None:
        self.phase = CLOSED
        for outlet in self.outlets:
            outlet.raise_bound(DONE)
        self.scheduler.node_closed(self)
        # A run is a cycle of references, which would hold its data until the next collection.
        del self.calculator
        for inlet in self.inlets:
            inlet.latest = None


def _needs_task(result: object) -> bool:
    return isasyncgen(result) or isawaitable(result)
