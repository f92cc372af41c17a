"""What the graph runtime costs for each streamed token: `python benchmarks/graph_overhead.py`.

The graph is wired like the answering half of graphs/llm.pbtxt, and its nodes only pass packets
on. Tokens arrive one per turn of the event loop, as an engine's do, so each wakes both the
generate node and the run's reader. The figure includes those wake-ups.
"""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from ovserve.calculators import parse_plan
from ovserve.graph import Calculator, Graph, Input, Output, Packet

GRAPH = """
input_stream: "prompt"
output_stream: "reply"
node {
  calculator: "Generate"
  input_stream: ["PROMPT:prompt", "STOP:stop"]
  input_stream_info { tag_index: "STOP" back_edge: true }
  output_stream: "OUT:tokens"
}
node {
  name: "textStreamer"
  calculator: "Stage"
  input_stream: ["PROMPT:prompt", "TOKEN:tokens"]
  output_stream: ["OUT:text", "STOP:stop"]
}
node {
  name: "parseOutput"
  calculator: "Stage"
  input_stream: ["PROMPT:prompt", "TOKEN:text"]
  output_stream: "OUT:event"
}
node {
  name: "partialResponse"
  calculator: "Stage"
  input_stream: ["PROMPT:prompt", "TOKEN:event"]
  output_stream: "OUT:partial"
}
node {
  name: "completeResponse"
  calculator: "Bystander"
  input_stream: ["PROMPT:prompt", "TOKEN:event"]
  output_stream: "OUT:complete"
}
node { calculator: "MergeCalculator" input_stream: ["partial", "complete"] output_stream: "reply" }
"""


class Generate(Calculator):
    input_handler = "ImmediateInputStreamHandler"
    max_in_flight = 2

    prompt = Input(int)
    stop = Input(int)
    out = Output(int)

    async def process(self) -> AsyncIterator[Packet]:
        for token in range(self.prompt.value):
            await asyncio.sleep(0)
            yield self.out(token)


class Stage(Calculator):
    prompt = Input(int)
    token = Input(int)
    out = Output(int)
    stop = Output(int, optional=True)

    def process(self) -> Iterator[Packet]:
        yield self.out(self.token.value)


class Bystander(Stage):
    """Like the response node that a request does not use: it stops reading after the prompt."""

    def process(self) -> Iterator[Packet]:
        self.token.close()
        yield from ()


async def _microseconds_per_token(graph: Graph, streams: int, tokens: int) -> float:
    async def request() -> None:
        run = graph.start()
        await run.send("prompt", tokens)
        run.close_inputs()
        received = [packet.value async for packet in run]
        if received != list(range(tokens)):
            raise AssertionError("the graph lost or reordered tokens")

    start = time.process_time()
    await asyncio.gather(*(request() for _ in range(streams)))
    return (time.process_time() - start) / (streams * tokens) * 1e6


def measure(streams: int = 1, tokens: int = 5000, repeats: int = 5) -> float:
    """The median CPU time in microseconds per token, with the start and end of the runs."""

    async def repeat() -> float:
        graph = await Graph.load(parse_plan(GRAPH, Path(__file__).parent, "benchmark"))
        times = [await _microseconds_per_token(graph, streams, tokens) for _ in range(repeats)]
        await graph.close()
        return statistics.median(times)

    return asyncio.run(repeat())


if __name__ == "__main__":
    print(f"1 stream of 5000 tokens:   {measure():.1f} µs per token")
    print(f"256 streams of 64 tokens:  {measure(256, 64):.1f} µs per token")
