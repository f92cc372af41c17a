"""Timestamps, joins, input handlers, back edges, sources and side packets."""

import asyncio

import pytest

from ovserve.graph import POST_STREAM, PRE_STREAM, NodeError
from tests.graph.helpers import BACK, ENDS, handler, load, node, outputs, packets, turns

TWO = 'input_stream: ["a", "b"] output_stream: "out"\n'
THREE = 'input_stream: ["a", "b", "c"] output_stream: "out"\n'


async def send_all(run, *sends):
    for stream, timestamp in sends:
        await run.send(stream, f"{stream}{timestamp}", timestamp)


@pytest.mark.parametrize("form", ["GENERATOR", "ASYNC", "COROUTINE"])
async def test_a_chain_keeps_order_and_timestamps(form):
    graph, _ = await load(
        ENDS, node("Add", "mid", "out", n=10, form=form), node("Add", "in", "mid", form=form)
    )
    run = graph.start()
    for timestamp in (-4, 7, 90):
        await run.send("in", timestamp, timestamp)
    assert [(p.stream, p.value, p.timestamp) for p in await packets(run)] == [
        ("out", 7, -4),
        ("out", 18, 7),
        ("out", 101, 90),
    ]


async def test_several_packets_of_one_call_take_the_next_timestamps():
    graph, _ = await load(ENDS, node("Repeat", "in", "out", n=2))
    found = await packets(graph.start(), [5, 6])
    assert [(p.value, p.timestamp) for p in found] == [(5, 0), (5, 1), (6, 2), (6, 3)]


async def test_a_join_does_not_wait_for_a_branch_that_stayed_silent():
    graph, _ = await load(
        ENDS,
        node("Multiples", "in", "even", n=2),
        node("Add", "even", "later", n=100, form="ASYNC"),
        node("Join", "in later", "out"),
    )
    run = graph.start()
    for value, joined in [(1, (1, None)), (2, (2, 102)), (3, (3, None))]:
        await run.send("in", value)
        assert (await anext(run)).value == joined


@pytest.mark.parametrize(("calculator", "early"), [("Hold", []), ("Advance", [(1, None)])])
async def test_without_an_offset_bounds_move_only_by_hand(calculator, early):
    graph, log = await load(
        'input_stream: "in"',
        node(calculator, "in", "held"),
        node("Join", "in held", "out"),
        node("Sink", "out"),
    )
    run = graph.start()
    await run.send("in", 1)
    await turns()
    assert [entry[1] for entry in log if isinstance(entry[1], tuple)] == early


async def test_an_offset_shifts_the_bounds():
    graph, _ = await load(ENDS, node("Delay", "in", "late"), node("Join", "in late", "out"))
    assert await outputs(graph.start(), [1, 2]) == [(1, None), (2, 1), (None, 2)]


async def test_the_default_handler_joins_by_timestamp_whatever_the_order_of_arrival():
    graph, _ = await load(TWO, node("Join", "a b", "out"))
    run = graph.start()
    await send_all(run, ("a", 0), ("a", 2), ("a", 3), ("b", 1), ("b", 2))
    assert await outputs(run) == [("a0", None), (None, "b1"), ("a2", "b2"), ("a3", None)]


async def test_the_immediate_handler_fires_on_arrival_even_back_in_time():
    graph, _ = await load(TWO, node("Join", "a b", "out", handler("Immediate")))
    run = graph.start()
    await send_all(run, ("a", 5), ("b", 1), ("b", 5))
    assert await outputs(run) == [("a5", None), (None, "b1"), (None, "b5")]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [(handler("Immediate"), [(1, 1)]), (handler("SyncSet", [":0"]), [(1, None), (None, 1)])],
)
async def test_groups_that_are_ready_together(policy, expected):
    graph, _ = await load(ENDS, node("Join", "in in", "out", policy))
    assert await outputs(graph.start(), [1]) == expected


async def test_sync_sets_wait_only_within_themselves():
    graph, _ = await load(THREE, node("Join", "a b c", "out", handler("SyncSet", [":0", ":1"])))
    run = graph.start()
    await send_all(run, ("a", 0), ("c", 4), ("b", 0))
    assert await outputs(run) == [(None, None, "c4"), ("a0", "b0", None)]


async def test_a_handler_of_the_graph_applies_to_nodes_without_their_own():
    graph, _ = await load(TWO, handler("Immediate"), node("Join", "a b", "out"))
    run = graph.start()
    await send_all(run, ("a", 0), ("b", 0))
    assert await outputs(run) == [("a0", None), (None, "b0")]


async def test_the_early_close_handler_closes_with_its_first_input():
    graph, log = await load(TWO, node("Join", "a b", "out", handler("EarlyClose")))
    run = graph.start()
    await send_all(run, ("a", 0), ("b", 0), ("b", 1))
    run.close_inputs("a")
    assert [packet.value async for packet in run] == [("a0", "b0")]
    assert ("Join", "close") in log


async def test_header_and_summary_packets_come_first_and_last():
    graph, _ = await load(
        ENDS,
        node("Summary", "in", "HEADER:header TOTAL:total"),
        node("Add", "total", "passed", n=0),
        node("Join", "header in passed", "out", handler("Default")),
    )
    assert await outputs(graph.start(), [2, 3]) == [
        (-1, None, None),
        (None, 2, None),
        (None, 3, None),
        (None, None, 5),
    ]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (3, 3, "must rise"),
        (PRE_STREAM, 0, "closed"),
        (0, POST_STREAM, "alone"),
        (0, 2**63, "64-bit"),
        (0, 1.5, "64-bit"),
    ],
)
async def test_a_bad_timestamp_is_refused_and_harms_nothing(first, second, message):
    graph, _ = await load(ENDS, node("Add", "in", "out"))
    run = graph.start()
    await run.send("in", 1, first)
    with pytest.raises(ValueError, match=message):
        await run.send("in", 2, second)
    assert [(p.value, p.timestamp) for p in await packets(run)] == [(2, first)]


async def test_send_checks_the_name_and_the_type():
    graph, _ = await load(ENDS, node("Add", "in", "out"))
    run = graph.start()
    with pytest.raises(ValueError, match="Did you mean 'in'"):
        await run.send("inn", 1)
    with pytest.raises(TypeError, match="carries int, not str"):
        await run.send("in", "1")


async def test_a_seeded_back_edge_is_synchronised_like_any_input():
    graph, log = await load(
        ENDS, node("Accumulate", "in BEFORE:sum", "out AFTER:sum", BACK % "BEFORE")
    )
    assert await outputs(graph.start(), [1, 2, 3]) == [1, 3, 6]
    assert log == [("Accumulate", "close")]


@pytest.mark.parametrize(("watch_for", "counted"), [(2, [0, 1, 2]), (99, [0, 1, 2, 3, 4])])
async def test_a_back_edge_reaches_a_running_call_and_the_idle_cycle_closes(watch_for, counted):
    graph, log = await load(
        ENDS,
        node("Generate", "in STOP:stop", "tokens", BACK % "STOP"),
        node("Watch", "tokens", "out STOP:stop", n=watch_for),
    )
    assert await outputs(graph.start(), [5]) == [*counted, -1]
    assert log[-2:] == [("Generate", "close"), ("Watch", "close")]


async def test_a_cycle_stays_open_while_the_input_does():
    graph, log = await load(
        ENDS,
        node("Generate", "in STOP:stop", "tokens", BACK % "STOP"),
        node("Watch", "tokens", "out STOP:stop", n=99),
    )
    run = graph.start()
    await run.send("in", 2)
    await turns()
    assert ("Generate", "close") not in log
    assert await outputs(run, [1]) == [0, 1, 0, -1]


@pytest.mark.parametrize("source", ["Counter", "Range"])
async def test_a_source_runs_until_it_has_no_more(source):
    graph, _ = await load('output_stream: "out"', node(source, "", "out", n=300))
    assert await outputs(graph.start()) == list(range(1, 301))


async def test_downstream_nodes_run_first():
    graph, log = await load(
        node("Counter", "", "a", n=2), node("Add", "a", "b", n=10), node("Sink", "b")
    )
    await outputs(graph.start())
    calls = [entry for entry in log if isinstance(entry[1], int)]
    assert calls == [("Add", 1), ("Sink", 11), ("Add", 2), ("Sink", 12)]


async def test_overlapping_calls_keep_their_own_packets_and_their_order():
    graph, log = await load(ENDS, node("Gated", "in", "out", "max_in_flight: 2"))
    run, gates = graph.start(), [asyncio.Event() for _ in range(3)]
    for number, gate in enumerate(gates):
        await run.send("in", (number, gate))
    await turns()
    assert [entry[2] for entry in log if entry[1] == "started"] == [0, 1]
    for gate in reversed(gates):
        gate.set()
        await turns()
    assert [(p.value, p.timestamp) for p in await packets(run)] == [(0, 0), (1, 1), (2, 2)]


async def test_merge_passes_on_every_packet_without_waiting():
    graph, _ = await load(TWO, node("MergeCalculator", "a b", "out"))
    run = graph.start()
    for stream in "aab":
        await run.send(stream, stream)
        assert (await anext(run)).value == stream


async def test_side_packets_of_a_run_are_its_own():
    graph, _ = await load(
        ENDS, 'input_side_packet: "k"', node("Scale", "in", "out", 'input_side_packet: "FACTOR:k"')
    )
    runs = [graph.start({"k": k, "undeclared": 0}) for k in (2, 3)]
    assert [await outputs(run, [5]) for run in runs] == [[10], [15]]
    with pytest.raises(NodeError, match="side packet 'k' was not supplied"):
        await outputs(graph.start(), [5])


async def test_open_waits_for_a_side_packet_that_a_node_sets():
    graph, _ = await load(
        ENDS,
        node("Scale", "in", "out", 'input_side_packet: "FACTOR:first"'),
        node("FirstAsSide", "in", "", 'output_side_packet: "FIRST:first"'),
    )
    run = graph.start()
    assert await outputs(run, [3, 4]) == [9, 12]
    assert run.side_packets == {"first": 3}
    with pytest.raises(NodeError, match="'first' was not supplied"):
        await outputs(graph.start(), [])


async def test_the_observer_sees_the_streams_of_its_types():
    class Observer(list):
        types = (str,)

        def __call__(self, stream, value):
            self.append((stream, value))

    graph, _ = await load(ENDS, node("Add", "in", "mid"), node("Words", "mid", "out"))
    run = graph.start(observer=(seen := Observer()))
    await outputs(run, [1, 2])
    assert seen == [("out", "2"), ("out", "3")]


async def test_timings_count_calls_per_node():
    graph, _ = await load(
        ENDS, node("Repeat", "in", "mid", n=3, form="ASYNC"), node("Add", "mid", "out")
    )
    run = graph.start()
    await outputs(run, [1, 2])
    assert {name: timing.calls for name, timing in run.timings.items()} == {"Repeat": 2, "Add": 6}
    assert run.timings["Repeat"].first_start < run.timings["Add"].first_start
    assert all(t.busy_seconds > 0 and t.last_end > t.first_start for t in run.timings.values())
