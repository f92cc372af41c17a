"""The log-probabilities of a prompt's own tokens.

GenAI reads them from the wrong row of logits whenever the batch holds a running sequence, and
skips those of cached tokens. So they come from a pipeline of their own, loaded on first use.
"""

import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import openvino as ov
import openvino_genai as genai

from ovserve.types import LoadError, RequestError, Status

logger = logging.getLogger(__name__)

_request_ids = itertools.count(2**62)


class PromptScorer:
    def __init__(self, load: Callable[[], genai.ContinuousBatchingPipeline]) -> None:
        self._load = load
        self._pipeline: genai.ContinuousBatchingPipeline | None = None
        # A step holds the GIL, so this thread takes turns with the main pipeline.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="scorer")

    def score(
        self, token_ids: Sequence[int], cancelled: threading.Event
    ) -> Future[tuple[float, ...]]:
        return self._thread.submit(self._score, token_ids, cancelled)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._pipeline = None

    def _score(self, token_ids: Sequence[int], cancelled: threading.Event) -> tuple[float, ...]:
        try:
            self._pipeline = self._pipeline or self._load()
            return prompt_logprobs(self._pipeline, token_ids, cancelled)
        except (LoadError, RuntimeError) as error:
            self._pipeline = None
            logger.error("Cannot compute a prompt's log-probabilities: %s", error)
            message = "The prompt's log-probabilities could not be computed."
            raise RequestError(message, status=Status.UNAVAILABLE, param="echo") from error


def prompt_logprobs(
    pipeline: genai.ContinuousBatchingPipeline,
    token_ids: Sequence[int],
    cancelled: threading.Event | None = None,
) -> tuple[float, ...]:
    """For each token after the first. The pipeline must be idle and have no prefix cache."""
    prompt = ov.Tensor(np.array([token_ids], dtype=np.int64))
    config = genai.GenerationConfig(max_new_tokens=0, echo=True)
    handle = pipeline.add_request(next(_request_ids), prompt, config)
    values: list[float] = []
    while pipeline.has_non_finished_requests():
        if cancelled and cancelled.is_set():
            handle.cancel()
        pipeline.step()
        while handle.can_read():
            for output in handle.read().values():
                values += output.generated_log_probs
    if len(values) != len(token_ids) and not (cancelled and cancelled.is_set()):
        raise RuntimeError(f"the pipeline scored {len(values)} of {len(token_ids)} tokens")
    return tuple(values[1:])
