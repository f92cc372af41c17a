"""The policy of automatic speculation, without a model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from ovserve.engine.speculation.acceptance import (
    DOUBTFUL,
    HOPEFUL,
    Acceptance,
    Expectations,
    LookupAcceptance,
)
from ovserve.engine.speculation.draft_length import (
    DRAFT_LENGTHS,
    Costs,
    Outlook,
    first_length,
    next_lengths,
)

# In units of a plain step, as on a small processor.
COSTS = Costs({0: 1.0, 2: 1.4, 4: 1.9, 8: 3.2}, token=0.2)


def job(acceptance, **fields):
    return Outlook(acceptance=acceptance, **{"context_tokens": 50, "allowed": 500} | fields)


@pytest.mark.parametrize(("acceptance", "length"), [(0.1, 0), (0.6, 2), (0.85, 4), (1.0, 8)])
def test_the_draft_grows_with_acceptance(acceptance, length):
    assert first_length(COSTS, job(acceptance), [], shared_tokens=0) == length


def test_a_full_batch_leaves_no_time_to_spare_for_drafts():
    assert first_length(COSTS, job(0.6), [job(0.6)] * 15, shared_tokens=0) == 0
    assert next_lengths(COSTS, [job(0.5, length=2)] * 16) == [0] * 16


def test_a_prefix_that_the_plain_pipeline_can_cache_outweighs_a_draft():
    assert first_length(COSTS, job(0.85), [], shared_tokens=1500) == 0


def test_a_running_job_moves_either_way():
    assert next_lengths(COSTS, [job(0.1, length=4)]) == [0]
    assert next_lengths(COSTS, [job(0.85)]) == [4]


@pytest.mark.parametrize("fields", [{"context_tokens": 4000}, {"allowed": 5}, {"movable": False}])
def test_a_job_stays_when_moving_cannot_pay(fields):
    assert next_lengths(COSTS, [job(0.85, **fields)]) == [0]


def test_a_draft_slower_than_the_model_is_never_used():
    costs = Costs({length: 1.0 + length for length in DRAFT_LENGTHS}, token=0.2)
    assert first_length(costs, job(1.0), [], shared_tokens=0) == 0


outlooks = st.builds(
    Outlook,
    length=st.sampled_from([*DRAFT_LENGTHS, 5, 16]),
    acceptance=st.floats(0, 1),
    context_tokens=st.integers(1, 4000),
    generated=st.integers(0, 1000),
    allowed=st.integers(1, 1000),
    movable=st.booleans(),
)


@given(st.lists(outlooks, max_size=6))
def test_a_move_is_never_undone_on_the_same_evidence(jobs):
    lengths = next_lengths(COSTS, jobs)
    moved = [replace(old, length=length) for old, length in zip(jobs, lengths, strict=True)]
    assert all(old == new for old, new in zip(jobs, moved, strict=True) if not old.movable)
    assert moved == jobs or next_lengths(COSTS, moved) != [old.length for old in jobs]


def test_lookup_acceptance_follows_from_the_tokens():
    acceptance = LookupAcceptance(0.5, prompt=[1, 2, 3, 9, 2, 4, 7], ngram_size=2)
    # After 9, 2 the longer match wins over the earlier one, which would guess 3.
    acceptance.record([9, 2, 4, 8], accepted=0, drafted=0)
    assert (acceptance.hits, acceptance.guesses) == (2, 4)


def test_acceptance_forgets_the_past():
    acceptance = Acceptance(0.9)
    for _ in range(40):
        acceptance.record([5], accepted=0, drafted=4)
    assert acceptance.rate < 0.1


def test_a_step_with_no_draft_says_nothing_of_a_draft_model():
    acceptance = Acceptance(0.9)
    acceptance.record([5], accepted=0, drafted=0)
    assert (acceptance.rate, acceptance.guesses) == (0.9, 0)


def missing(guesses):
    acceptance = Acceptance(0.5)
    for _ in range(guesses):
        acceptance.record([5], accepted=0, drafted=1)
    return acceptance


def test_expectations_are_learnt_for_each_size_of_prompt():
    expectations = Expectations(copies_prompt=True)
    assert (expectations.rate(30), expectations.rate(300)) == (DOUBTFUL, HOPEFUL)
    expectations.learn(300, missing(100))
    assert (expectations.rate(310), expectations.rate(3000)) == (HOPEFUL / 2, HOPEFUL)


def test_a_draft_model_that_failed_is_tried_again_in_time():
    expectations = Expectations(copies_prompt=False)
    expectations.learn(300, missing(100))
    for _ in range(50):
        expectations.learn(300, missing(0))
    assert expectations.rate(300) > HOPEFUL
