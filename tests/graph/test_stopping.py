"""Full queues, closed inputs, cancellation, errors, and loading."""

import asyncio
import gc
import threading
import weakref

import pytest

from ovserve.graph import Graph, GraphError, NodeError
from tests.graph.helpers import BACK, ENDS, load, node, outputs, plan, turns, until

ENDLESS = ["Endless", "AsyncEndless", "ThreadedEndless"]


def made(log):
    return sum(entry[1] == "made" for entry in log)


def ends(log):
    return {entry[0]: entry[1] for entry in log if entry[1] in ("close", "aborted")}


@pytest.mark.parametrize("producer", ENDLESS)
async def test_a_reader_that_stalls_suspends_the_generator(producer):
    graph, log = await load(
        ENDS, "max_queue_size: 4", node(producer, "in", "mid"), node("Add", "mid", "out", n=0)
    )
    run = graph.start()
    await run.send("in", 0)
    await until(lambda: made(log) >= 8)
    await turns()
    assert made(log) == 8

    assert [(await anext(run)).value for _ in range(50)] == list(range(50))
    assert made(log) <= 58
    await run.cancel()
    assert (producer, "finally") in log


async def test_send_waits_for_room():
    graph, _ = await load(ENDS, "max_queue_size: 1", node("Gated", "in", "out"))
    run, gate = graph.start(), asyncio.Event()
    await run.send("in", (0, gate))
    await run.send("in", (1, gate))
    third = asyncio.create_task(run.send("in", (2, gate)))
    await turns()
    assert not third.done()
    gate.set()
    assert [(await anext(run)).value for _ in range(3)] == [0, 1, 2]
    await third


HELD = [node("Hold", "in", "held"), node("Join", "in held", "out")]


async def test_a_deadlock_grows_the_queue():
    graph, _ = await load(ENDS, "max_queue_size: 2", *HELD)
    assert await outputs(graph.start(), range(20)) == [(n, n) for n in range(20)]


async def test_a_deadlock_can_be_reported():
    graph, _ = await load(ENDS, "max_queue_size: 2 report_deadlock: true", *HELD)
    with pytest.raises(NodeError, match=r"'Join'.*deadlock.*max_queue_size"):
        await outputs(graph.start(), range(20))


async def test_a_slow_node_is_no_deadlock():
    graph, _ = await load(
        ENDS,
        "max_queue_size: 1 report_deadlock: true",
        node("Add", "in", "slow", form="ASYNC"),
        node("Sum", "in slow", "out"),
    )
    assert await outputs(graph.start(), range(20)) == [2 * n + 1 for n in range(20)]


async def test_queues_can_be_unlimited():
    graph, _ = await load(ENDS, "max_queue_size: -1 report_deadlock: true", *HELD)
    assert len(await outputs(graph.start(), range(500))) == 500


@pytest.mark.parametrize("taker", ["Take", "ThreadedTake"])
@pytest.mark.parametrize("producer", ENDLESS)
async def test_closing_an_input_cancels_all_that_only_fed_it(producer, taker):
    graph, log = await load(
        ENDS, node(producer, "in", "a"), node("Add", "a", "b"), node(taker, "b", "out", n=3)
    )
    assert await outputs(graph.start(), [0]) == [1, 2, 3]
    assert log.index((producer, "finally")) < log.index((producer, "aborted"))
    assert ends(log) == {producer: "aborted", "Add": "aborted", taker: "close"}


async def test_a_producer_goes_on_while_it_has_another_reader():
    graph, _ = await load(
        ENDS,
        node("Endless", "in", "a"),
        node("Take", "a", "few", n=1),
        node("Take", "a", "many", n=300),
        node("Sum", "few many", "out"),
    )
    assert await outputs(graph.start(), [0]) == list(range(300))


async def test_a_back_edge_does_not_keep_a_cycle_alive():
    graph, log = await load(
        ENDS,
        node("Generate", "in STOP:stop", "tokens", BACK % "STOP"),
        node("Watch", "tokens", "text STOP:stop", n=-5),
        node("Take", "text", "out", n=2),
    )
    assert await outputs(graph.start(), [10**12]) == [0, 1]
    assert ends(log) == {"Generate": "aborted", "Watch": "aborted", "Take": "close"}
    assert ("Generate", "finally") in log


async def test_a_run_ends_once_no_node_reads_though_its_input_is_open():
    graph, _ = await load(ENDS, node("Take", "in", "out", n=1))
    run = graph.start()
    for value in range(300):
        await run.send("in", value)
    assert [packet.value async for packet in run] == [0]


@pytest.mark.parametrize("producer", ["Endless", "AsyncEndless"])
@pytest.mark.parametrize("queue", [100, -1])
async def test_a_node_that_never_waits_leaves_the_event_loop_to_others(producer, queue):
    graph, log = await load(
        f'input_stream: "in" max_queue_size: {queue}', node(producer, "in", "a"), node("Sink", "a")
    )
    run = graph.start()
    await run.send("in", 0)
    await until(lambda: made(log) > 3000)
    await run.cancel()
    assert ends(log) == {producer: "aborted", "Sink": "aborted"}


@pytest.mark.parametrize("delay", [0, 5])
async def test_cancel_interrupts_a_call_and_closes_each_node_once(delay):
    graph, log = await load(ENDS, node("Gated", "in", "mid"), node("Add", "mid", "out"))
    run = graph.start()
    await run.send("in", (0, asyncio.Event()))
    reader = asyncio.create_task(anext(run, "ended"))
    await turns(delay)
    await run.cancel()
    await asyncio.gather(run.cancel(), run.cancel())
    assert await reader == "ended"
    assert sorted(name for name, what, *_ in log if what == "aborted") == ["Add", "Gated"]
    assert (("Gated", "finally") in log) == bool(delay)


async def test_cancel_lets_a_close_that_has_begun_finish():
    graph, log = await load(ENDS, node("SlowClose", "in", "out"))
    run = graph.start()
    run.close_inputs()
    await anext(run)
    await run.cancel()
    assert log[-2:] == [("SlowClose", "closing"), ("SlowClose", "closed")]
    assert await outputs(run) == []


async def test_a_blocking_node_leaves_the_loop_free_and_is_closed_after_it_returns():
    graph, log = await load(ENDS, node("InThread", "in", "out"))
    run, gate = graph.start(), threading.Event()
    await run.send("in", gate)
    await until(lambda: ("InThread", "started") in log)
    cancelling = asyncio.create_task(run.cancel())
    await turns()
    assert not cancelling.done()
    gate.set()
    await cancelling
    assert log[-2:] == [("InThread", "returned"), ("InThread", "aborted")]
    assert await outputs(graph.start(), [gate]) != [threading.get_ident()]


@pytest.mark.parametrize("stage", ["open", "process", "close"])
async def test_an_error_names_its_node_and_every_opened_node_is_closed(stage):
    graph, log = await load(
        ENDS,
        node("Add", "in", "a", n=0),
        node("Fail", "a", "b", stage=f'"{stage}"', n=2),
        node("Add", "b", "out", n=0),
    )
    with pytest.raises(NodeError) as caught:
        await outputs(graph.start(), [1, 2, 3])
    assert caught.value.node == "Fail"
    assert caught.value.__cause__.args == (stage,)
    assert {entry[0] for entry in log if entry[1] == "open"} == ends(log).keys()
    assert ends(log)["Add#3"] == "aborted"


async def test_an_error_follows_the_packets_before_it_and_spares_other_runs():
    graph, _ = await load(ENDS, node("Fail", "in", "out", n=2))
    failing, other = graph.start(), graph.start()
    for value in (1, 2, 3):
        await failing.send("in", value)
    assert (await anext(failing)).value == 1
    with pytest.raises(NodeError):
        await anext(failing)
    assert await outputs(other, [1, 3]) == [1, 3]


async def test_a_node_without_streams_loads_once_for_all_runs():
    graph, log = await load(
        ENDS,
        node("Scale", "in", "out", 'input_side_packet: "FACTOR:big"'),
        node("Model", extra='input_side_packet: "BASE:base" output_side_packet: "MODEL:big"', n=1),
        node("Model", extra='output_side_packet: ["MODEL:base", "EXTRA:extra"]', n=9),
    )
    assert graph.side_packets == {"base": 9, "extra": 0, "big": 10}
    assert [await outputs(graph.start(), [n]) for n in (1, 2)] == [[10], [20]]
    await graph.close()
    await graph.close()
    assert [entry for entry in log if entry[0] != "Scale"] == [
        ("Model#3", "load", True),
        ("Model#2", "load", False),
        ("Model#2", "unload"),
        ("Model#3", "unload"),
    ]


MODEL = node("Model", extra='output_side_packet: "MODEL:model"')


async def test_a_failed_load_unloads_what_had_loaded():
    log = []
    with pytest.raises(NodeError, match="'Fail'"):
        await Graph.load(plan(ENDS, MODEL, node("Fail", "in", "out", stage='"load"')), [log])
    assert log == [("Model", "load", False), ("Model", "unload")]


async def test_closing_a_graph_cancels_its_runs_and_survives_a_failed_unload(caplog):
    graph, log = await load(ENDS, MODEL, node("Fail", "in", "out", stage='"unload"'))
    graph.start()
    await graph.close()
    assert log[-2:] == [("Fail", "aborted"), ("Model", "unload")]
    assert "'Fail' failed to unload" in caplog.text
    with pytest.raises(RuntimeError, match="closed"):
        graph.start()


async def test_a_missing_ambient_value_is_named():
    with pytest.raises(GraphError, match="node 'Add': it needs a list"):
        await Graph.load(plan(ENDS, node("Add", "in", "out")))


async def test_a_finished_run_frees_its_packets_without_the_garbage_collector():
    class Big:
        pass

    graph, _ = await load(ENDS, node("Join", "in", "out"))
    gc.disable()
    try:
        run, big = graph.start(), Big()
        alive = weakref.ref(big)
        await run.send("in", big)
        await outputs(run)
        del big
        assert alive() is None
    finally:
        gc.enable()
