"""Chooses draft lengths from acceptance, step cost and load. Knows no pipeline.

A length of 0 means the plain pipeline. A running job changes its length only by computing its
context again, and jobs in different pipelines do not share a step.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct

DRAFT_LENGTHS = (0, 2, 4, 8)
REQUIRED_GAIN = 1.05
"""Estimates are rough, so speculating, or any change, must promise at least this much."""
HORIZON = 128
"""An answer is expected to go on for this many tokens, or for as many as it has had."""


class Costs(Struct, frozen=True):
    """In seconds."""

    step: Mapping[int, float]
    """For one job alone, by draft length."""
    token: float
    """For each further token in a step, or in a prompt."""

    def of_step(self, lengths: Sequence[int]) -> float:
        """One step of one pipeline, with a job for each of `lengths`."""
        longest = max(lengths)
        further_tokens = sum(length + 1 for length in lengths) - (longest + 1)
        nearest = min(self.step, key=lambda length: (length < longest, abs(length - longest)))
        return self.step[nearest] + further_tokens * self.token


class Outlook(Struct, frozen=True, kw_only=True):
    """One job, as the choice sees it."""

    length: int = 0
    acceptance: float
    context_tokens: int
    generated: int = 0
    allowed: int
    """The tokens that it may still generate."""
    movable: bool = True


def tokens_per_step(acceptance: float, length: int) -> float:
    """A step gives one token, and each drafted token up to the first wrong one."""
    return sum(acceptance**position for position in range(length + 1))


def first_length(costs: Costs, job: Outlook, others: Sequence[Outlook], shared_tokens: int) -> int:
    """For a new job. Only the plain pipeline can take `shared_tokens` from a prefix cache."""

    def seconds(length: int) -> float:
        total = _seconds(costs, [*others, job], [*(other.length for other in others), length])
        return total * REQUIRED_GAIN + shared_tokens * costs.token if length else total

    return min(DRAFT_LENGTHS, key=seconds)


def next_lengths(costs: Costs, jobs: Sequence[Outlook]) -> list[int]:
    """For running jobs: as they are, or all that can move at one length."""
    present = [job.length for job in jobs]

    def seconds(lengths: list[int]) -> float:
        if lengths == present:
            return _seconds(costs, jobs, lengths)
        recomputed = sum(
            job.context_tokens
            for job, length in zip(jobs, lengths, strict=True)
            if length != job.length
        )
        return _seconds(costs, jobs, lengths) * REQUIRED_GAIN + recomputed * costs.token

    plans = [[length if job.movable else job.length for job in jobs] for length in DRAFT_LENGTHS]
    return min([present, *plans], key=seconds)


def _seconds(costs: Costs, jobs: Sequence[Outlook], lengths: Sequence[int]) -> float:
    """The engine's time for what is expected of `jobs`. Each pays its share of its steps."""
    total = 0.0
    for speculating in (False, True):
        batch = [(job, n) for job, n in zip(jobs, lengths, strict=True) if (n > 0) == speculating]
        if batch:
            share = costs.of_step([length for _, length in batch]) / len(batch)
            for job, length in batch:
                expected = min(job.allowed, max(HORIZON, job.generated))
                total += share * expected / tokens_per_step(job.acceptance, length)
    return total
