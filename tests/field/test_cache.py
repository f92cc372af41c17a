"""The real model in a cache of 384 tokens."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from random import Random

import openai
import psutil
import pytest

from tests.field.chats import sdk
from tests.server.calls import send_raw
from tests.serving import wait_for

CRAMPED = {"model_name": "cramped"}
both = pytest.mark.parametrize("stream", [False, True])


def body(rng, length, max_tokens, **fields):
    prompt = [rng.randrange(100, 9000) for _ in range(length)]
    fields |= {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    return {"model": "cramped", "prompt": prompt, **fields}


def complete(server, fields, *, stream, leave_after=None):
    """The last chunk's choice."""
    create = sdk(server).completions.create
    reply = create(model="", prompt="", stream=stream, extra_body=fields)
    if not stream:
        return reply.choices[0]
    with reply:
        return list(islice(reply, leave_after))[-1].choices[0]


def jobs(server, state):
    return server.metric(f"ovserve:num_requests_{state}", **CRAMPED)


@pytest.fixture(autouse=True)
def all_is_given_back(field):
    yield
    wait_for(lambda: not jobs(field, "running") + jobs(field, "waiting"), timeout=60)
    wait_for(lambda: not field.metric("ovserve:kv_cache_usage_perc", **CRAMPED), timeout=60)
    assert not field.metric("ovserve:engine_restarts_total", **CRAMPED)


def test_answers_that_cannot_all_fit_take_turns_among_cancellations(field):
    rng = Random(0)
    bodies = [body(rng, 20, 40) for _ in range(16)]
    patience = [rng.choice([None, rng.randint(1, 20)]) for _ in bodies]

    def answer(fields, leave_after):
        return complete(field, fields, stream=True, leave_after=leave_after).finish_reason

    with ThreadPoolExecutor(16) as pool:
        finishes = list(pool.map(answer, bodies, patience))
    assert [finish for finish, left in zip(finishes, patience, strict=True) if not left] == [
        "length"
    ] * patience.count(None)


@both
def test_a_prompt_within_the_context_but_beyond_the_cache_is_refused(field, stream):
    with pytest.raises(openai.BadRequestError, match="1000 tokens, and the KV cache holds"):
        complete(field, body(Random(1), 1000, 1), stream=stream)


@both
def test_an_answer_that_outgrows_the_cache_ends_in_an_error(field, stream):
    with pytest.raises(openai.APIError) as raised:
        complete(field, body(Random(2), 300, 200), stream=stream)
    assert raised.value.code == "kv_cache_full"


@both
def test_leaving_while_queued_or_decoding_stops_the_work(field, stream):
    def started():
        return field.metric("ovserve:time_to_first_token_seconds_count", **CRAMPED)

    def failed(status):
        return field.metric("ovserve:request_failure_total", status=status, **CRAMPED)

    rng, before = Random(3), (started(), failed("499"), failed("503"))
    with send_raw(field, body(rng, 8, 4000, stream=stream), "/v1/completions"):
        wait_for(lambda: started() > before[0])
        with send_raw(field, body(rng, 200, 4000, stream=stream), "/v1/completions"):
            wait_for(lambda: jobs(field, "waiting"))
        wait_for(lambda: not jobs(field, "waiting"))
    wait_for(lambda: failed("499") == before[1] + 2, timeout=60)
    assert (started(), failed("503")) == (before[0] + 1, before[2])


@pytest.mark.large
@pytest.mark.timeout(1800)
def test_memory_levels_off_over_many_distinct_prompts(field):
    rng, front = Random(4), psutil.Process(field.process.pid)

    def mib_after(count):
        for _ in range(count):
            fields = body(rng, rng.randint(200, 300), 1)
            assert complete(field, fields, stream=False).finish_reason == "length"
        return sum(p.memory_info().rss for p in (front, *field.descendants())) / 2**20

    # Keeping the second hundred's keys and values would take over 1,000 MiB.
    half_way = mib_after(100)
    assert mib_after(100) - half_way < 50
