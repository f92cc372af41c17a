"""The whole path, from socket to the real engine and back."""

import os
import signal
import sys

import psutil
import pytest

from tests.server.calls import CHAT, chat, chat_body, content, send_raw, streamed_text
from tests.serving import model_graph, serving, wait_for

STORY = {"text": "Tell a story about a lighthouse.", "temperature": 0, "max_tokens": 60}


def running(server):
    return server.metric("ovserve:num_requests_running") + server.metric(
        "ovserve:num_requests_waiting"
    )


@pytest.mark.parametrize("stream", [False, True])
def test_health_is_answered_during_a_prefill_and_leaving_stops_it(server, stream):
    first_tokens = server.metric("ovserve:time_to_first_token_seconds_count")
    with send_raw(server, chat_body("tiny", f"{stream} " + "word " * 7500, stream=stream)):
        wait_for(lambda: running(server))
        for _ in range(20):
            assert server.http.get("/v2/health/ready").status_code == 200
    wait_for(lambda: not running(server))
    assert server.metric("ovserve:time_to_first_token_seconds_count") == first_tokens
    wait_for(lambda: server.metric("ovserve:kv_cache_usage_perc") == 0, timeout=60)


def test_the_front_holds_no_weights(server):
    assert content(chat(server, "tiny", **STORY))
    mapped = [region.path for region in psutil.Process(server.process.pid).memory_maps()]
    assert not [path for path in mapped if path.endswith("openvino_model.bin")]


@pytest.mark.skipif(sys.platform == "win32", reason="SIGKILL")
def test_a_stream_outlives_its_worker_while_another_model_keeps_serving(
    tiny_model, graph, tmp_path
):
    (tmp_path / "real.pbtxt").write_text(model_graph(tiny_model))
    with serving("--config", tmp_path / "real.pbtxt", "--config", graph(text="Other")) as server:
        undisturbed = content(chat(server, "real", **STORY))
        [worker] = psutil.Process(server.process.pid).children()
        with server.http.stream(
            "POST", CHAT, json=chat_body("real", stream=True, **STORY)
        ) as stream:
            lines = stream.iter_lines()
            heard = [next(lines) for _ in range(10)]
            os.kill(worker.pid, signal.SIGKILL)
            wait_for(lambda: server.http.get("/v2/health/ready").status_code == 503)
            assert content(chat(server)) == "Other"
            heard += lines
        assert streamed_text(heard) == undisturbed
        assert server.http.get("/v2/health/ready").status_code == 200
        assert server.metric("ovserve:engine_restarts_total", model_name="real") == 1
