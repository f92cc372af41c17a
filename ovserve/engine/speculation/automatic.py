"""Speculate only while it pays, by moving jobs between a plain and a speculative backend."""

import logging
from bisect import bisect_left
from collections import deque

from msgspec.structs import replace

from ovserve.engine.backend import Backend, Outcome
from ovserve.engine.interface import EngineStats
from ovserve.engine.progress import Progress
from ovserve.engine.speculation.acceptance import (
    Acceptance,
    Expectations,
    LookupAcceptance,
    as_text,
)
from ovserve.engine.speculation.draft_length import Costs, Outlook, first_length, next_lengths
from ovserve.engine.speculation.methods import DEFAULT_DRAFT_LENGTH, Method, speculation_parameters
from ovserve.types import Job, RequestError, TokenBatch

logger = logging.getLogger(__name__)

REVIEW_STEPS = 4
REMEMBERED_PROMPTS = 32
NGRAM_SIZE = 6
"""Above OVMS's default, since a longer match is more often the passage being copied."""


class _Entry(Progress):
    def __init__(self, job: Job, acceptance: Acceptance) -> None:
        super().__init__(job)
        self.acceptance = acceptance
        self.length = 0
        self.movable = False
        self.decoding = False
        """Whether the backend that has it now has finished its prompt."""

    def outlook(self) -> Outlook:
        return Outlook(
            length=self.length,
            acceptance=self.acceptance.rate,
            context_tokens=self.context_length,
            generated=len(self.tokens),
            allowed=self.job.sampling.max_tokens - len(self.tokens),
            movable=self.movable and self.decoding,
        )


class AutoSpeculation:
    def __init__(
        self,
        plain: Backend,
        speculative: Backend,
        method: Method,
        costs: Costs,
        *,
        caches_prefixes: bool,
    ) -> None:
        self._plain = plain
        self._speculative = speculative
        self._method = method
        self._costs = costs
        self._expectations = Expectations(copies_prompt=method is Method.PROMPT_LOOKUP)
        self._prompts: deque[str] = deque(maxlen=REMEMBERED_PROMPTS if caches_prefixes else 0)
        self._entries: dict[int, _Entry] = {}
        self._steps = 0

    def submit(self, job_id: int, job: Job) -> None:
        entry = _Entry(job, self._acceptance(job))
        if speculation_parameters(job.sampling):
            entry.length = job.sampling.num_assistant_tokens or DEFAULT_DRAFT_LENGTH
            self._speculative.submit(job_id, job)
        else:
            if self._can_speculate(job):
                others = [other.outlook() for other in self._entries.values()]
                shared = self._shared_tokens(job)
                entry.length = first_length(self._costs, entry.outlook(), others, shared)
                entry.movable = entry.resumable
            self._place(job_id, entry)
        self._entries[job_id] = entry

    def cancel(self, job_id: int) -> None:
        if entry := self._entries.get(job_id):
            self._backend(entry).cancel(job_id)
            self._forget(job_id)

    def step(self) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for backend in (self._plain, self._speculative):
            if backend.busy:
                outcomes += [self._record(*outcome) for outcome in backend.step()]
        self._steps += 1
        if self._steps % REVIEW_STEPS == 0:
            outcomes += self._review()
        return outcomes

    @property
    def busy(self) -> bool:
        return self._plain.busy or self._speculative.busy

    def started(self) -> set[int]:
        return self._plain.started() | self._speculative.started()

    def stats(self) -> EngineStats:
        plain, speculative = self._plain.stats(), self._speculative.stats()
        return EngineStats(
            running=plain.running + speculative.running,
            waiting=plain.waiting + speculative.waiting,
            cache_usage=max(plain.cache_usage, speculative.cache_usage),
            drafted_tokens=speculative.drafted_tokens,
        )

    def _acceptance(self, job: Job) -> Acceptance:
        expected = self._expectations.rate(len(job.token_ids))
        if self._method is Method.PROMPT_LOOKUP:
            return LookupAcceptance(expected, job.token_ids, NGRAM_SIZE)
        return Acceptance(expected)

    def _can_speculate(self, job: Job) -> bool:
        try:
            self._method.check(job)
        except RequestError:
            return False
        return True

    def _shared_tokens(self, job: Job) -> int:
        """How much of the prompt recent ones began with too: what a prefix cache is worth."""
        prompt = as_text(job.token_ids)
        shared = max((_common_length(prompt, old) for old in self._prompts), default=0)
        self._prompts.append(prompt)
        return shared

    def _backend(self, entry: _Entry) -> Backend:
        return self._speculative if entry.length else self._plain

    def _place(self, job_id: int, entry: _Entry) -> None:
        job = entry.rest()
        if entry.length:
            sampling = replace(job.sampling, num_assistant_tokens=entry.length)
            if self._method is Method.PROMPT_LOOKUP:
                sampling = replace(sampling, max_ngram_size=NGRAM_SIZE)
            job = replace(job, sampling=sampling)
        entry.decoding = False
        self._backend(entry).submit(job_id, job)

    def _record(self, job_id: int, result: TokenBatch | RequestError) -> Outcome:
        entry = self._entries[job_id]
        if isinstance(result, TokenBatch):
            result = entry.record(result)
            drafted = entry.length if entry.decoding else 0
            entry.acceptance.record(result.token_ids, result.accepted_tokens, drafted)
            entry.decoding = True
        if isinstance(result, RequestError) or entry.finished:
            self._forget(job_id)
        return job_id, result

    def _forget(self, job_id: int) -> None:
        entry = self._entries.pop(job_id)
        self._expectations.learn(len(entry.job.token_ids), entry.acceptance)

    def _review(self) -> list[Outcome]:
        """Returns the jobs that their new backend refused."""
        entries = list(self._entries.items())
        lengths = next_lengths(self._costs, [entry.outlook() for _, entry in entries])
        refused = []
        for (job_id, entry), length in zip(entries, lengths, strict=True):
            if length == entry.length:
                continue
            logger.debug("Job %d goes from draft length %d to %d", job_id, entry.length, length)
            self._backend(entry).cancel(job_id)
            entry.length = length
            try:
                self._place(job_id, entry)
            except RequestError as error:
                refused.append(self._record(job_id, error))
        return refused


def _common_length(one: str, other: str) -> int:
    return bisect_left(range(len(one)), True, key=lambda end: one[: end + 1] != other[: end + 1])
