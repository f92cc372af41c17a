"""A job that a backend may take out of a pipeline in mid-answer, to go on with it later."""

from msgspec.structs import replace

from ovserve.engine.resuming import as_later_batch, is_resumable, resume
from ovserve.types import Job, TokenBatch


class Progress:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.tokens: list[int] = []
        self.resumable = is_resumable(job)
        self._unfinished = job.sequences

    @property
    def finished(self) -> bool:
        return self._unfinished == 0

    @property
    def context_length(self) -> int:
        return len(self.job.token_ids) + len(self.tokens)

    def rest(self) -> Job:
        """The job that generates what is still to come."""
        return resume(self.job, self.tokens)

    def record(self, batch: TokenBatch, *, waited: float = 0.0) -> TokenBatch:
        """Returns the batch as it would be had the job never been held back or moved."""
        if self.tokens and self.resumable:
            batch = as_later_batch(batch)
        elif not self.tokens and waited:
            batch = replace(batch, queue_seconds=batch.queue_seconds + waited)
        self.tokens += batch.token_ids
        if batch.finish:
            self._unfinished -= 1
        return batch
