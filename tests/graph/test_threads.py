import asyncio
import threading

from ovserve.calculators import parse_plan
from ovserve.graph import Graph

NODES = """
import threading
from ovserve.graph import Calculator, Input, Output

class Wait(Calculator):
    blocking = True
    gate = Input(threading.Event, tag="")
    out = Output(bool, tag="")

    def process(self):
        return self.out(self.gate.value.wait(120))
"""
GRAPH = """
input_stream: "a" output_stream: "b"
node { calculator: "Wait" input_stream: "a" output_stream: "b" }
"""


async def answer(graph, gate):
    run = graph.start()
    await run.send("a", gate)
    run.close_inputs()
    return [packet.value async for packet in run]


async def test_a_node_with_all_its_threads_stuck_holds_up_no_other(tmp_path):
    (tmp_path / "nodes.py").write_text(NODES)
    stuck, free = [await Graph.load(parse_plan(GRAPH, tmp_path, "graph")) for _ in range(2)]
    shut, opened = threading.Event(), threading.Event()
    opened.set()
    waiting = asyncio.gather(*(answer(stuck, shut) for _ in range(40)))
    try:
        await asyncio.sleep(0.1)
        assert await asyncio.wait_for(answer(free, opened), 60) == [True]
    finally:
        shut.set()
    assert await waiting == [[True]] * 40
    await asyncio.gather(stuck.close(), free.close())
