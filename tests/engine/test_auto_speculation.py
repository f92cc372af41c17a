"""Automatic speculation on the real engine. Costs are set, so that no choice hangs on a clock."""

import pytest

from ovserve.engine import loading
from ovserve.engine.speculation import automatic
from ovserve.engine.speculation.draft_length import DRAFT_LENGTHS, Costs
from ovserve.engine.speculation.step_costs import measure_costs
from ovserve.types import RequestError
from tests.engine.backends import COPYING, OPEN, ask, drain, expected, load, run, step_into, tiny

COSTS = Costs({0: 1.0, 2: 1.5, 4: 2.0, 8: 3.2}, token=0.05)
NUMBERS = "Repeat: " + " ".join(f"w{number}" for number in range(14))


@pytest.fixture(scope="module")
def measured():
    return []


@pytest.fixture(scope="module")
def backend(measured):
    def measure(*backends):
        measured.append(measure_costs(*backends))
        return COSTS

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "measure_costs", measure)
        return load(auto_speculation=True)


def drafted_for(backend, job):
    before = backend.stats().drafted_tokens
    answer = run(backend, job)
    assert (answer.tokens, answer.finish) == (expected(job).tokens, expected(job).finish)
    return backend.stats().drafted_tokens - before


def test_every_draft_length_is_timed_at_load(backend, measured):
    (costs,) = measured
    assert tuple(costs.step) == DRAFT_LENGTHS
    assert min(costs.token, *costs.step.values()) > 0


def test_open_text_is_not_speculated_on(backend):
    assert drafted_for(backend, ask(OPEN)) == 0


def test_an_answer_that_copies_starts_to_speculate_in_mid_answer(backend):
    job = ask(NUMBERS, max_tokens=36, logprobs=True)
    answer = run(backend, job)
    assert (answer.tokens, answer.finish) == (expected(job).tokens, expected(job).finish)
    assert len(answer.logprobs) == len(answer.tokens)
    assert [batch.accepted_tokens for batch in answer.batches[:4]] == [0] * 4
    assert answer.accepted > 0
    assert not any(batch.queue_seconds for batch in answer.batches[1:])


def test_an_answer_that_does_not_copy_stops_speculating(backend, monkeypatch):
    monkeypatch.setattr(automatic.Expectations, "rate", lambda *_: 0.6)
    assert 0 < drafted_for(backend, ask(OPEN, max_tokens=32)) < 2 * 20


def test_a_seeded_answer_is_never_moved(backend, monkeypatch):
    monkeypatch.setattr(automatic.Expectations, "rate", lambda *_: 0.0)
    assert drafted_for(backend, ask(NUMBERS, max_tokens=28, temperature=0.2, seed=1)) == 0


@pytest.mark.parametrize("sampling", [{"min_tokens": 12}, {"beams": 2, "max_tokens": 4}])
def test_what_speculation_cannot_run_runs_plain(backend, monkeypatch, sampling):
    monkeypatch.setattr(automatic.Expectations, "rate", lambda *_: 1.0)
    assert drafted_for(backend, ask(COPYING, **sampling)) == 0


def test_a_request_may_set_its_own_draft(backend):
    before = backend.stats().drafted_tokens
    answer = run(backend, ask(OPEN, num_assistant_tokens=3))
    assert answer.tokens == expected(ask(OPEN)).tokens
    assert backend.stats().drafted_tokens - before == 3 * (len(answer.batches) - 1)
    with pytest.raises(RequestError, match="min_tokens"):
        backend.submit(0, ask(OPEN, num_assistant_tokens=3, min_tokens=2))


def test_cancelling_reaches_both_pipelines(backend):
    backend.submit(0, ask(OPEN, max_tokens=500, min_tokens=1))  # which keeps it plain
    backend.submit(1, ask(OPEN, max_tokens=500, num_assistant_tokens=2))
    answers = {}
    while len(answers) < 2:
        step_into(backend, answers)
    assert (backend.started(), backend.stats().running) == ({0, 1}, 2)
    backend.cancel(0)
    backend.cancel(1)
    assert drain(backend) == {}


@pytest.mark.large
def test_a_draft_model_is_chosen_when_it_is_cheap(monkeypatch):
    monkeypatch.setattr(loading, "measure_costs", lambda *_: COSTS)
    assert drafted_for(load(draft=tiny(), auto_speculation=True), ask(OPEN)) > 0
