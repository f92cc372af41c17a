"""Calculators for the runtime's tests. Each writes what happens to it in the ambient log."""

import asyncio
import itertools
import threading
from typing import Literal

from msgspec import Struct

from ovserve.graph import (
    POST_STREAM,
    PRE_STREAM,
    Calculator,
    Input,
    Inputs,
    Output,
    SideInput,
    SideOutput,
)


class Options(Struct, frozen=True):
    n: int = 1
    form: Literal["GENERATOR", "ASYNC", "COROUTINE"] = "GENERATOR"
    stage: str = "process"


class Logged(Calculator):
    options: Options
    log = SideInput(list, ambient=True)

    def note(self, *what):
        self.log.value.append((self.name, *what))

    def open(self):
        self.note("open")

    def close(self):
        self.note("aborted" if self.aborted else "close")


class Stage(Logged):
    """`transform` runs in the form that the options choose."""

    x = Input(int, tag="")
    out = Output(int, tag="")

    def process(self):
        values = self.transform(self.x.value)
        if self.options.form == "ASYNC":
            return self._async(values)
        if self.options.form == "COROUTINE":
            return self._coroutine(values)
        return (self.out(value) for value in values)

    async def _async(self, values):
        for value in values:
            await asyncio.sleep(0)
            yield self.out(value)

    async def _coroutine(self, values):
        await asyncio.sleep(0)
        return (self.out(value) for value in values)


class Add(Stage):
    def transform(self, value):
        self.note(value)
        return [value + self.options.n]


class Multiples(Stage):
    def transform(self, value):
        return [value] if value % self.options.n == 0 else []


class Repeat(Stage):
    def transform(self, value):
        return [value] * self.options.n


class Take(Stage):
    taken = 0

    def transform(self, value):
        self.taken += 1
        if self.taken == self.options.n:
            self.x.close()
        return [value]


class ThreadedTake(Take):
    blocking = True


class Endless(Logged):
    x = Input(int, tag="")
    stop = Input(int, optional=True)
    out = Output(int, tag="")

    def process(self):
        try:
            for value in itertools.count():
                self.note("made", value)
                yield self.out(value)
        finally:
            self.note("finally")


class ThreadedEndless(Endless):
    blocking = True


class AsyncEndless(Endless):
    async def process(self):
        try:
            for value in itertools.count():
                self.note("made", value)
                yield self.out(value)
        finally:
            await asyncio.sleep(0)
            self.note("finally")


class Generate(Endless):
    """Counts up to its input, or until STOP."""

    input_handler = "ImmediateInputStreamHandler"
    max_in_flight = 2
    stopped = False

    async def process(self):
        if self.stop.value is not None:
            self.stopped = True
            return
        try:
            value = 0
            while value < self.x.value and not self.stopped:
                yield self.out(value)
                await asyncio.sleep(0)
                value += 1
        finally:
            self.note("finally")


class Watch(Logged):
    x = Input(int, tag="")
    out = Output(int, tag="")
    stop = Output(int)

    def process(self):
        yield self.out(self.x.value)
        if self.x.value == self.options.n:
            yield self.stop(0)

    def close(self):
        super().close()
        yield self.out(-1)


class Join(Logged):
    xs = Inputs(object, tag="")
    out = Output(tuple, tag="")

    def process(self):
        return self.out(tuple(x.value for x in self.xs))


class Sum(Logged):
    xs = Inputs(int, tag="")
    out = Output(int, tag="")

    def process(self):
        return self.out(sum(x.value or 0 for x in self.xs))


class Accumulate(Logged):
    x = Input(int, tag="")
    before = Input(int)
    out = Output(int, tag="")
    after = Output(int)

    def open(self):
        return self.after(0)

    def process(self):
        if self.x.value is not None:
            yield self.out(self.before.value + self.x.value)
            yield self.after(self.before.value + self.x.value, self.timestamp + 1)


class Hold(Logged):
    """Sends everything at the end, with the timestamps that it came with."""

    timestamp_offset = None
    x = Input(int, tag="")
    out = Output(int, tag="")

    def open(self):
        self.held = []

    def process(self):
        self.held.append(self.out(self.x.value, self.timestamp))

    def close(self):
        yield from self.held


class Advance(Hold):
    def process(self):
        self.out.advance(self.timestamp + 1)


class Delay(Hold):
    timestamp_offset = 1

    def process(self):
        return self.out(self.x.value, self.timestamp + 1)


class Summary(Logged):
    timestamp_offset = None
    x = Input(int, tag="")
    header = Output(int)
    total = Output(int)
    sum = 0

    def open(self):
        return self.header(-1, PRE_STREAM)

    def process(self):
        self.sum += self.x.value

    def close(self):
        return self.total(self.sum, POST_STREAM)


class Counter(Logged):
    out = Output(int, tag="")
    count = 0

    def process(self):
        self.count += 1
        return self.out(self.count) if self.count <= self.options.n else None


class Range(Counter):
    async def process(self):
        for value in range(1, self.options.n + 1):
            yield self.out(value)


class Sink(Logged):
    x = Input(object, tag="")

    def process(self):
        self.note(self.x.value)


class Gated(Logged):
    """Waits for the event that it is sent."""

    x = Input(tuple, tag="")
    out = Output(int, tag="")

    async def process(self):
        self.note("started", self.x.value[0])
        try:
            await self.x.value[1].wait()
        finally:
            self.note("finally")
        return self.out(self.x.value[0])


class SlowClose(Add):
    async def close(self):
        self.note("closing")
        for _ in range(20):
            await asyncio.sleep(0)
            yield self.out(0)
        self.note("closed")


class InThread(Logged):
    blocking = True
    x = Input(threading.Event, tag="")
    out = Output(int, tag="")

    def process(self):
        self.note("started")
        self.x.value.wait(60)
        self.note("returned")
        return self.out(threading.get_ident())


class Fail(Logged):
    x = Input(int, tag="")
    out = Output(int, tag="")

    def check(self, stage):
        if self.options.stage == stage:
            raise KeyError(stage)

    def load(self):
        self.check("load")

    def unload(self):
        self.check("unload")

    def open(self):
        self.check("open")
        super().open()

    def process(self):
        if self.x.value == self.options.n:
            self.check("process")
        return self.out(self.x.value)

    def close(self):
        super().close()
        self.check("close")


class Model(Logged):
    base = SideInput(int, optional=True)
    model = SideOutput(int)
    extra = SideOutput(int, optional=True)

    open = Calculator.open
    close = Calculator.close

    async def load(self):
        self.note("load", self.extra.connected)
        yield self.model(self.options.n + (self.base.value or 0))
        yield self.extra(0)

    def unload(self):
        self.note("unload")


class Scale(Logged):
    factor = SideInput(int)
    x = Input(int, tag="")
    out = Output(int, tag="")
    spare = Output(int, optional=True)

    def process(self):
        yield self.out(self.x.value * self.factor.value)
        yield self.spare(0)


class FirstAsSide(Logged):
    x = Input(int, tag="")
    first = SideOutput(int)

    def process(self):
        self.x.close()
        return self.first(self.x.value)


class Words(Calculator):
    x = Input(int | str, tag="")
    out = Output(str, tag="")

    def process(self):
        return self.out(str(self.x.value))


class Either(Words):
    out = Output(int | str, tag="")
