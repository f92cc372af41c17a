"""What ovserve sets out to reach, as figures of the workloads or ratios of two."""

import operator
from collections.abc import Iterator
from functools import partial

from msgspec import Struct

from benchmarks.arena import EQUAL, LLAMA, OURS, OVMS
from benchmarks.decoding import ADAPTED, AUTOMATIC, BASE, DRAFTED, LARGE, LOOKUP
from benchmarks.front import FRONT, GRAPH, SCALED
from benchmarks.results import Figure, Results
from benchmarks.scheduling import STREAMS

_RELATIONS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt}


class Target(Struct, frozen=True):
    label: str
    figure: Figure
    over: Figure | None = None
    relation: str = ""
    """Empty for a figure that is only shown."""
    bound: float = 0
    unit: str = "×"

    def values(self, results: Results) -> list[float]:
        """Ratios are taken within each round."""
        values = self.figure.values(results)
        if not self.over:
            return values
        return [a / b for a, b in zip(values, self.over.values(results), strict=False)]

    def is_met(self, value: float) -> bool:
        return _RELATIONS[self.relation](value, self.bound)


def _streams() -> Iterator[Target]:
    def speed(case: str, rival: str) -> tuple[Figure, Figure]:
        figure = partial(Figure, "streams", case, metric="tokens/s")
        return figure(OURS), figure(rival)

    for case in STREAMS:
        label = f"{case}, against the bare pipeline with equal settings"
        yield Target(label, *speed(case, EQUAL), "≥", 0.97)
    yield Target("1 stream, against llama.cpp", *speed("1 stream", LLAMA), "≥", 1.0)
    yield Target("4 streams, against llama.cpp", *speed("4 streams", LLAMA))
    yield Target("16 streams, against llama.cpp", *speed("16 streams", LLAMA), "≥", 1.3)
    memory = Figure("streams", "16 streams", OURS, "first process, MB")
    yield Target("16 streams, memory of the front process", memory, None, "<", 300, " MB")


def _scheduling() -> Iterator[Target]:
    waited = partial(Figure, "prefix", metric="all have text, s")
    eight, bare = waited("eight at once", OURS), waited("eight at once", OVMS)
    label = "8 requests on a new 512-token prefix"
    yield Target(f"{label}, sooner than the bare pipeline", bare, eight, "≥", 5)
    yield Target(f"{label}, against the time of one", eight, waited("one", OURS), "≤", 1.6)

    alone = Figure("overtaking", "alone", OURS, "long prompt, s")
    followed = partial(Figure, "overtaking", "followed", OURS)
    label = "A short prompt behind 2,000 tokens"
    yield Target(
        f"{label}, against the long one's time", followed("short prompt, s"), alone, "≤", 0.15
    )
    yield Target(f"{label}, growth of that time", followed("long prompt, s"), alone, "<", 1.1)

    gap = partial(Figure, "gaps", "interrupted", metric="longest gap, ms")
    label = "Longest gap while 2,000 tokens arrive, against the bare pipeline"
    yield Target(label, gap(OURS), gap(OVMS), "≤", 0.5)

    took = partial(Figure, "agents", "agents", metric="end to end, s")
    yield Target("8 agents, against the bare pipeline", took(OVMS), took(OURS), "≥", 2)
    yield Target("8 agents, against llama.cpp", took(LLAMA), took(OURS), "≥", 2)


def _decoding() -> Iterator[Target]:
    for case, task, bound in (("open", "open text", 0.95), ("edit", "an edit", 1.2)):
        small = partial(Figure, "speculation", case, metric="tokens/s")
        large = partial(Figure, "draft", case, metric="tokens/s")
        yield Target(f"Automatic speculation on {task}", small(AUTOMATIC), small(OURS), "≥", bound)
        yield Target(f"Prompt lookup on {task}", small(LOOKUP), small(OURS))
        yield Target(f"A 135M draft for 1.7B on {task}", large(DRAFTED), large(LARGE))

    memory = partial(Figure, "lora", "12 streams", metric="memory, MB")
    speed = partial(Figure, "lora", "12 streams", metric="tokens/s")
    yield Target("Memory with eight adapters", memory(ADAPTED), memory(BASE), "<", 1.5)
    yield Target("Throughput over two adapters and the base", speed(ADAPTED), speed(BASE), "≥", 0.7)


def _front() -> Iterator[Target]:
    rate = Figure("front", "256 streams", FRONT, "tokens a CPU second")
    graph = Figure("front", "256 streams", GRAPH, "µs a token")
    yield Target("Front alone, 256 streams on one core", rate, None, "≥", 10_000, " tokens/s")
    yield Target("Graph, for each token", graph, None, "<", 30, " µs")
    for axis in SCALED:
        cost = partial(Figure, "scaling", axis, FRONT)
        for name, metric in (("time", "CPU s"), ("memory", "added MB")):
            label = f"10× the {axis}, front's {name}"
            yield Target(label, cost(f"10×, {metric}"), cost(f"1×, {metric}"), "≤", 10)


TARGETS = [*_streams(), *_scheduling(), *_decoding(), *_front()]
