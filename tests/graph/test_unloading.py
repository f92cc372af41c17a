import gc
import weakref

from tests.graph.helpers import ENDS, load, node, outputs, turns

NODES = """
from ovserve.graph import Calculator, Input, Output, SideOutput

class Weights: ...

class Heavy(Calculator):
    x = Input(int, tag="")
    out = Output(int, tag="")
    weights = SideOutput(Weights)

    def load(self):
        yield self.weights(Weights())

    def process(self):
        yield self.out(self.x.value)
"""


async def test_closing_frees_what_was_loaded_without_waiting_for_the_collector(tmp_path):
    (tmp_path / "heavy.py").write_text(NODES)
    heavy = node("Heavy", "in", "out", 'output_side_packet: "WEIGHTS:weights"')
    graph, _ = await load(ENDS, heavy, directory=tmp_path)
    weights = weakref.ref(graph.side_packets["weights"])
    gc.disable()
    try:
        assert await outputs(graph.start(), [1]) == [1]
        await turns()
        await graph.close()
        assert weights() is None
    finally:
        gc.enable()
