"""What the stateful backend does beyond the contract that all backends keep."""

import pytest
from msgspec.structs import replace

from ovserve.engine.lora.adapters import Adapters
from ovserve.engine.preflight.gate import Preflight
from ovserve.engine.stateful import StatefulBackend
from ovserve.types import RequestError
from tests.engine.backends import OPEN, ask, drain, engine_config, load, run, step_into

LIMIT = 24


@pytest.fixture(scope="module")
def backend():
    return load(pipeline_type="LM", properties={"MAX_PROMPT_LEN": str(LIMIT)})


def test_jobs_wait_their_turn_in_order(backend):
    for job_id in (7, 3, 5):
        backend.submit(job_id, ask(OPEN, max_tokens=2))
    answers = {}
    step_into(backend, answers)
    stats = backend.stats()
    assert (backend.started(), stats.running, stats.waiting) == ({7}, 1, 2)
    assert list(drain(backend, answers)) == [7, 3, 5]
    waits = [answer.batches[0].queue_seconds for answer in answers.values()]
    assert waits[0] < waits[1] < waits[2]


def test_the_prompt_limit_is_exact(backend):
    job = ask(OPEN, max_tokens=1)
    assert run(backend, replace(job, token_ids=(100,) * LIMIT)).finish
    with pytest.raises(RequestError, match=f"at most {LIMIT}") as raised:
        backend.submit(0, replace(job, token_ids=(100,) * (LIMIT + 1)))
    assert raised.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("sampling", "param"),
    [
        ({"beams": 2}, "best_of"),
        ({"logprobs": True}, "logprobs"),
        ({"prompt_logprobs": True}, "logprobs"),
    ],
)
def test_refuses_what_it_cannot_honour(backend, sampling, param):
    with pytest.raises(RequestError, match="stateful pipeline") as raised:
        backend.submit(0, ask(OPEN, **sampling))
    assert raised.value.param == param


class Npu:
    """Stands in for a pipeline that gives two tokens, and then returns or fails."""

    def __init__(self, fault=None):
        self.fault = fault

    def generate(self, prompt, config, streamer):
        streamer.write([10, 11])
        if self.fault:
            raise self.fault


def on(npu):
    config = engine_config()
    preflight = Preflight(config.model.vocab_size, probe=None)
    return StatefulBackend(npu, Adapters(config), preflight, None)


def test_an_answer_that_fills_the_npus_cache_ends_on_length():
    answer = run(on(Npu()), ask(OPEN))
    assert (answer.tokens, answer.finish) == ([10, 11], "length")


def test_a_fault_of_the_device_ends_the_backend():
    backend = on(Npu(RuntimeError("device lost")))
    with pytest.raises(RuntimeError, match="device lost"):
        run(backend, ask(OPEN))
    assert backend.started() == {0}
