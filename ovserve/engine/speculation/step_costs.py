"""Time a plain and a speculative backend, since what a draft costs depends on the machine."""

import logging
import time

from ovserve.engine.backend import Backend
from ovserve.engine.speculation.draft_length import DRAFT_LENGTHS, Costs
from ovserve.types import Job, Sampling

logger = logging.getLogger(__name__)

PROMPT = tuple(range(100, 148))
ROUNDS = 2
STEPS = 3


def measure_costs(plain: Backend, speculative: Backend) -> Costs:
    """Each figure is the fastest seen, as noise only ever adds time."""
    prompts: list[float] = []
    steps: dict[int, list[float]] = {length: [] for length in DRAFT_LENGTHS}
    for _ in range(ROUNDS):
        for length in DRAFT_LENGTHS:
            prompt, *later = _time_batches(speculative if length else plain, length)
            steps[length] += later
            if length:  # The plain backend may have the prompt in its cache.
                prompts.append(prompt)

    fastest = {length: min(seconds) for length, seconds in steps.items()}
    # A longer draft cannot be cheaper.
    step = {n: max(fastest[m] for m in DRAFT_LENGTHS if m <= n) for n in DRAFT_LENGTHS}
    logger.info(
        "A step costs, by draft length: %s",
        ", ".join(f"{length}: {seconds * 1000:.1f} ms" for length, seconds in step.items()),
    )
    return Costs(step, token=min(prompts) / len(PROMPT))


def _time_batches(backend: Backend, length: int) -> list[float]:
    sampling = Sampling(
        max_tokens=(STEPS + 2) * (length + 1),
        temperature=0,
        ignore_eos=True,
        num_assistant_tokens=length or None,
    )
    backend.submit(0, Job(token_ids=PROMPT, sampling=sampling))
    seconds: list[float] = []
    start = time.perf_counter()
    while backend.busy and len(seconds) <= STEPS:
        if backend.step():
            seconds.append(time.perf_counter() - start)
            start = time.perf_counter()
    backend.cancel(0)
    while backend.busy:
        backend.step()
    return seconds
