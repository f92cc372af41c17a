import shutil

import pytest

from ovserve.graph import GraphError
from tests.graph.helpers import BACK, ENDS, HERE, load, node, outputs, plan

PORTS = 'input_stream: "IN:x" output_stream: "OUT:y"\n'
DEFAULTS = "graph_options { [type.googleapis.com/Options] { n: 7 } }\n"
TWICE = [
    PORTS,
    DEFAULTS,
    node("Add", "x", "mid", 'option_value: "n:options/n"', name="first"),
    node("Add", "mid", "y", 'option_value: "OPTIONS:options"', name="second"),
]


@pytest.fixture
def folder(tmp_path):
    shutil.copy(HERE / "nodes.py", tmp_path)
    return tmp_path


def define(folder, name, *parts):
    (folder / f"{name.lower()}.pbtxt").write_text(f'type: "{name}"\n' + "".join(parts))


async def test_subgraphs_nest_and_each_use_has_its_own_names_and_options(folder):
    define(folder, "Twice", *TWICE)
    define(
        folder,
        "Outer",
        PORTS,
        DEFAULTS,
        node("Twice", "IN:x", "OUT:mid", 'option_value: "Options/n:Options/n"', name="given"),
        node("Twice", "IN:mid", "OUT:y", name="default"),
    )
    graph, _ = await load(ENDS, node("Outer", "IN:in", "OUT:out", n=100), directory=folder)
    assert await outputs(graph.start(), [0]) == [214]
    assert [node.name for node in graph.plan.nodes] == [
        "Outer/given/first",
        "Outer/given/second",
        "Outer/default/first",
        "Outer/default/second",
    ]
    assert {file.name for file in graph.plan.files} == {"outer.pbtxt", "twice.pbtxt", "nodes.py"}


async def test_a_subgraph_may_have_options_that_no_node_of_it_has(folder):
    (folder / "step.py").write_text("import msgspec\nclass Step(msgspec.Struct):\n  size: int = 2")
    declared = "graph_options { [type.googleapis.com/Step] {} }"
    define(folder, "S", PORTS, declared, node("Add", "x", "y", 'option_value: "n:options/size"'))
    graph, _ = await load(
        ENDS,
        node("S", "IN:in", "OUT:mid"),
        node("S", "IN:mid", "OUT:out", "options { [Step.ext] { size: 30 } }"),
        directory=folder,
    )
    assert await outputs(graph.start(), [0]) == [32]


@pytest.mark.parametrize("looped", [True, False])
async def test_a_subgraphs_input_may_be_a_back_edge_or_unwired(folder, looped):
    define(folder, "G", PORTS, 'input_stream: "STOP:s"', node("Generate", "x STOP:s", "y"))
    used = (
        node("G", "IN:in STOP:stop", "OUT:tokens", BACK % "STOP")
        if looped
        else node("G", "IN:in", "OUT:tokens")
    )
    graph, _ = await load(ENDS, used, node("Watch", "tokens", "out STOP:stop"), directory=folder)
    assert await outputs(graph.start(), [3]) == ([0, 1, -1] if looped else [0, 1, 2, -1])


@pytest.mark.parametrize(
    ("inner", "outer", "message"),
    [
        (TWICE, node("S", "INN:in", "OUT:out"), "S has no input_stream INN. Did you mean 'IN'"),
        (TWICE, node("S", "", "OUT:out"), "node 'S/first': Add needs an input_stream"),
        ([PORTS], node("S", "IN:in", "OUT:out"), "is empty"),
        ([PORTS, node("S", "IN:x", "OUT:y")], node("S", "IN:in", "OUT:out"), "contains itself"),
        (
            [PORTS, node("Add", "x", "y", m=1)],
            node("S", "IN:in", "OUT:out"),
            r"s\.pbtxt:3: node 'Add': unknown option 'm'",
        ),
        (
            [PORTS, DEFAULTS, node("Add", "x", "y", 'option_value: "n:options/fom"')],
            node("S", "IN:in", "OUT:out"),
            "the graph has no option 'fom'. Did you mean 'form'",
        ),
        (
            [PORTS, DEFAULTS, node("Add", "x", "y", 'option_value: "stag:options/stage"')],
            node("S", "IN:in", "OUT:out"),
            "unknown option 'stag'. Did you mean 'stage'",
        ),
        (
            [PORTS, DEFAULTS, node("Add", "x", "y", 'option_value: "n:options/stage"')],
            node("S", "IN:in", "OUT:out"),
            "Expected `int`, got `str`",
        ),
    ],
)
def test_a_wrong_subgraph(folder, inner, outer, message):
    define(folder, "S", *inner)
    with pytest.raises(GraphError, match=message):
        plan(ENDS, outer, directory=folder)


@pytest.mark.parametrize(("depth", "width", "message"), [(40, 1, "16 deep"), (15, 9, "1000 nodes")])
def test_subgraphs_cannot_blow_up(folder, depth, width, message):
    define(folder, "S0", node("Counter", "", "x"))
    for level in range(1, depth):
        define(folder, f"S{level}", node(f"S{level - 1}") * width)
    with pytest.raises(GraphError, match=message):
        plan(node(f"S{depth - 1}"), directory=folder)
