"""Drive one continuous batching pipeline."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from ovserve.engine.backend import Outcome
from ovserve.engine.interface import EngineStats
from ovserve.types import Job, RequestError, Status, TokenBatch

_FINISH: dict[Any, Any] = {
    genai.GenerationFinishReason.STOP: "stop",
    genai.GenerationFinishReason.LENGTH: "length",
}


class ContinuousBackend:
    def __init__(
        self,
        pipeline: genai.ContinuousBatchingPipeline,
        configure: Callable[[Job], genai.GenerationConfig],
    ) -> None:
        self.pipeline = pipeline
        self._configure = configure
        self._request_ids = itertools.count()
        self._jobs: dict[int, tuple[Job, genai.GenerationHandle]] = {}

    def submit(self, job_id: int, job: Job) -> None:
        prompt = ov.Tensor(np.array([job.token_ids], dtype=np.int64))
        handle = self.pipeline.add_request(next(self._request_ids), prompt, self._configure(job))
        self._jobs[job_id] = job, handle

    def cancel(self, job_id: int) -> None:
        if entry := self._jobs.pop(job_id, None):
            entry[1].cancel()

    def step(self) -> list[Outcome]:
        self.pipeline.step()
        outcomes: list[Outcome] = []
        for job_id, (job, handle) in list(self._jobs.items()):
            status = handle.get_status()
            if status == genai.GenerationStatus.IGNORED:
                error = RequestError("The KV cache is full.", status=Status.UNAVAILABLE)
                outcomes.append((job_id, error))
            elif handle.can_read():
                best = sorted(handle.read().values(), key=lambda output: -output.score)
                for choice, output in enumerate(best[: job.sequences], job.choice):
                    tokens = tuple(output.generated_ids[: job.sampling.max_tokens])
                    logprobs = tuple(output.generated_log_probs) if job.sampling.logprobs else ()
                    finish = _FINISH.get(output.finish_reason)
                    outcomes.append((job_id, TokenBatch(choice, tokens, finish, logprobs)))
            if status != genai.GenerationStatus.RUNNING:
                del self._jobs[job_id]
        return outcomes

    @property
    def busy(self) -> bool:
        return bool(self.pipeline.has_non_finished_requests())

    def started(self) -> set[int]:
        return set(self._jobs)

    def stats(self) -> EngineStats:
        return EngineStats(running=len(self._jobs))
