"""Measures a run's tokens by watching its streams, so that no node has to report them."""

import logging
import time

from ovserve.telemetry import metrics
from ovserve.telemetry.logs import TRACE
from ovserve.types import Prompt, TextPiece, TokenBatch

logger = logging.getLogger(__name__)


class TokenMeter:
    types = (Prompt, TextPiece)

    def __init__(self, model: str, request_id: str, started: float) -> None:
        self._model = model
        self._request_id = request_id
        self._started = started
        self._gaps = metrics.INTER_TOKEN_LATENCY.labels(model)
        self._generated = metrics.GENERATION_TOKENS.labels(model)
        self._prompt: Prompt | None = None
        self._text_stream = ""
        self._last_heard: dict[int, float] = {}
        self._first_token_seconds = 0.0
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._completion_tokens = 0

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

    def summary(self) -> dict[str, float]:
        if not self._last_heard:
            return {}
        return {
            "first_token_seconds": round(self._first_token_seconds, 3),
            "prompt_tokens": self._prompt_tokens,
            "cached_tokens": self._cached_tokens,
            "completion_tokens": self._completion_tokens,
        }

    def _hear(self, piece: TextPiece) -> None:
        batch, now = piece.batch, time.perf_counter()
        logger.log(TRACE, "%s tokens %r text %r", self._request_id, batch.token_ids, piece.text)
        if batch.choice in self._last_heard:
            self._gaps.observe(now - self._last_heard[batch.choice])
        else:
            self._begin_choice(batch, now)
        self._last_heard[batch.choice] = now
        self._completion_tokens += len(batch.token_ids)
        self._generated.inc(len(batch.token_ids))
        if batch.accepted_tokens:
            metrics.ACCEPTED_TOKENS.labels(self._model).inc(batch.accepted_tokens)
        if piece.finish:
            metrics.FINISHED.labels(self._model, piece.finish).inc()

    def _begin_choice(self, batch: TokenBatch, now: float) -> None:
        if not self._last_heard:
            self._first_token_seconds = now - self._started
            metrics.TIME_TO_FIRST_TOKEN.labels(self._model).observe(self._first_token_seconds)
        metrics.QUEUE_TIME.labels(self._model).observe(batch.queue_seconds)
        if self._prompt is None or batch.choice % self._prompt.request.n:
            return
        length = len(self._prompt.inputs[batch.choice // self._prompt.request.n].token_ids)
        self._prompt_tokens += length
        self._cached_tokens += batch.cached_tokens
        metrics.PROMPT_TOKENS.labels(self._model).inc(length)
        metrics.PREFIX_QUERIES.labels(self._model).inc(length)
        metrics.PREFIX_HITS.labels(self._model).inc(batch.cached_tokens)
