from contextlib import ExitStack

import pytest

from tests.server.calls import CHAT, chat, chat_body, connect, content, send_raw
from tests.serving import wait_for


def runs(server, model):
    return server.metric("ovms_current_graphs", name=model)


def test_a_late_first_token_is_preceded_by_comments(scripted):
    response = chat(scripted, "late", stream=True)
    assert response.text.startswith(": keep-alive\n\n")
    assert content(response) == "At last."


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", ["slow", "worker"])
def test_disconnect_cancels_generation(scripted, model, stream):
    def jobs():
        return scripted.metric("ovserve:num_requests_running", model_name=model)

    with send_raw(scripted, chat_body(model, stream=stream)):
        wait_for(jobs)
    wait_for(lambda: not jobs() and not runs(scripted, model), timeout=60)
    assert scripted.metric("ovserve:request_failure_total", model_name=model, status="499")


def test_dropped_and_stalled_streams_leave_room_for_a_short_chat(scripted):
    with ExitStack() as stack:
        body = chat_body("endless", stream=True)
        streams = [stack.enter_context(send_raw(scripted, body)) for _ in range(32)]
        for dropped in streams[:16]:
            dropped.close()
        assert content(chat(scripted)) == "Hello there."
        dropped = {"model_name": "endless", "status": "499"}
        wait_for(lambda: scripted.metric("ovserve:request_failure_total", **dropped) >= 16)
        wait_for(lambda: not runs(scripted, "endless"))


def test_a_body_that_never_arrives_expires(scripted):
    with send_raw(scripted, {}, declared_length=1000) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_headers_that_never_end_expire(scripted):
    with connect(scripted) as connection:
        connection.sendall(b"POST /v3/completions HTTP/1.1\r\nHost: localhost\r\n")
        assert connection.recv(100) == b""


def test_a_declared_length_over_the_limit_is_refused_unread(scripted):
    with send_raw(scripted, {}, declared_length=10**12) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_chunked_body_over_the_limit_is_refused(scripted):
    response = scripted.http.post(CHAT, content=iter([b" " * 60_000] * 2))
    assert response.status_code == 413
    assert "100000 bytes" in response.json()["error"]["message"]
