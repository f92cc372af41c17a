"""One model's trouble, beside others that must not feel it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.field.chats import Said, both_ways, saying, sdk
from tests.server.calls import chat
from tests.serving import wait_for


def counted(server, stream):
    reply = sdk(server).completions.create(
        model="fragile",
        prompt=[1000],
        max_tokens=5,
        stream=stream,
        extra_body={"return_token_ids": True},
    )
    chunks = reply if stream else [reply]
    return [token for chunk in chunks for token in getattr(chunk.choices[0], "token_ids", ()) or ()]


@pytest.mark.parametrize("stream", [False, True])
def test_a_fatal_device_error_costs_readiness_until_a_new_engine_goes_on(field, graphs, stream):
    def readiness():
        return field.http.get("/v2/health/ready").status_code

    (graphs / "gate").touch()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(counted, field, stream)
        try:
            wait_for(lambda: readiness() == 503)
            assert field.http.get("/v2/health/live").status_code == 200
            assert both_ways(field, "parrot", saying(field, "Fine.")) == Said("Fine.")
            assert not answer.done()
        finally:
            (graphs / "gate").unlink()
        assert answer.result() == [1001, 1002, 1003, 1004, 1005]
    assert readiness() == 200
    assert "CL_OUT_OF_RESOURCES" in field.log


def test_a_gguf_of_another_architecture_fails_to_load_by_name(field):
    assert "has the architecture 'mamba2'" in field.log
    assert chat(field, "alien").status_code == 503
