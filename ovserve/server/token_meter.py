"""Measures a run's tokens by watching its streams, so that no node has to report them."""

import logging
import time
from collections.abc import Callable

from msgspec import Struct

from ovserve.telemetry import metrics
from ovserve.telemetry.logs import TRACE
from ovserve.types import Prompt, TextPiece

logger = logging.getLogger(__name__)


class Step(Struct, frozen=True, array_like=True):
    """One batch of tokens as counts, which is all that a replica has to tell the front."""

    moment: float
    """By `time.perf_counter`."""
    choice: int
    tokens: int
    accepted_tokens: int
    finish: str | None
    queue_seconds: float
    prompt_tokens: int
    """0 unless the choice is the first of its prompt."""
    cached_tokens: int


class TokenWatcher:
    """A run's observer."""

    types = (Prompt, TextPiece)

    def __init__(self, request_id: str, count: Callable[[Step], None]) -> None:
        self._count = count
        self._request_id = request_id
        self._prompt: Prompt | None = None
        self._text_stream = ""

    def __call__(self, stream: str, value: object) -> None:
        if isinstance(value, Prompt):
            self._prompt = value
            for encoded in value.inputs:
                logger.log(TRACE, "%s prompt %r", self._request_id, encoded.text)
                logger.log(TRACE, "%s prompt ids %r", self._request_id, encoded.token_ids)
        elif isinstance(value, TextPiece):
            # A user's node may pass the same pieces on in a second stream.
            self._text_stream = self._text_stream or stream
            if stream == self._text_stream:
                self._hear(value)

    def _hear(self, piece: TextPiece) -> None:
        batch = piece.batch
        logger.log(TRACE, "%s tokens %r text %r", self._request_id, batch.token_ids, piece.text)
        step = Step(
            moment=time.perf_counter(),
            choice=batch.choice,
            tokens=len(batch.token_ids),
            accepted_tokens=batch.accepted_tokens,
            finish=piece.finish,
            queue_seconds=batch.queue_seconds,
            prompt_tokens=self._prompt_length(batch.choice),
            cached_tokens=batch.cached_tokens,
        )
        self._count(step)

    def _prompt_length(self, choice: int) -> int:
        if self._prompt is None or choice % self._prompt.request.n:
            return 0
        return len(self._prompt.inputs[choice // self._prompt.request.n].token_ids)


class TokenMeter:
    def __init__(self, model: str, started: float) -> None:
        self._model = model
        self._started = started
        self._gaps = metrics.INTER_TOKEN_LATENCY.labels(model)
        self._generated = metrics.GENERATION_TOKENS.labels(model)
        self._last_heard: dict[int, float] = {}
        self._first_token_seconds = 0.0
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._completion_tokens = 0

    def count(self, step: Step) -> None:
        if step.choice in self._last_heard:
            self._gaps.observe(step.moment - self._last_heard[step.choice])
        else:
            self._begin_choice(step)
        self._last_heard[step.choice] = step.moment
        self._completion_tokens += step.tokens
        self._generated.inc(step.tokens)
        if step.accepted_tokens:
            metrics.ACCEPTED_TOKENS.labels(self._model).inc(step.accepted_tokens)
        if step.finish:
            metrics.FINISHED.labels(self._model, step.finish).inc()

    def summary(self) -> dict[str, float]:
        if not self._last_heard:
            return {}
        return {
            "first_token_seconds": round(self._first_token_seconds, 3),
            "prompt_tokens": self._prompt_tokens,
            "cached_tokens": self._cached_tokens,
            "completion_tokens": self._completion_tokens,
        }

    def _begin_choice(self, step: Step) -> None:
        if not self._last_heard:
            self._first_token_seconds = step.moment - self._started
            metrics.TIME_TO_FIRST_TOKEN.labels(self._model).observe(self._first_token_seconds)
        metrics.QUEUE_TIME.labels(self._model).observe(step.queue_seconds)
        if not step.prompt_tokens:
            return
        self._prompt_tokens += step.prompt_tokens
        self._cached_tokens += step.cached_tokens
        metrics.PROMPT_TOKENS.labels(self._model).inc(step.prompt_tokens)
        metrics.PREFIX_QUERIES.labels(self._model).inc(step.prompt_tokens)
        metrics.PREFIX_HITS.labels(self._model).inc(step.cached_tokens)
