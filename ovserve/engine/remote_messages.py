"""Jobs and token batches as the KServe tensors that any client of ovserve may use."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import asdict

from ovserve.protos.kserve import (
    FINAL,
    ModelInferRequest,
    read_parameters,
    split_elements,
)
from ovserve.types import Job, TokenBatch

GRAMMAR_FIELD = "structural_tag"


def job_request(model: str, job: Job) -> Any:
    """Every option is spelled out, so that the other server's defaults change nothing."""
    options = asdict(job.sampling)
    options |= {
        "best_of": options.pop("beams"),
        "n": job.sequences,
        "echo": options.pop("prompt_logprobs") or not job.sampling.max_tokens,
        "stop_token_ids": () if job.sampling.ignore_eos else job.sampling.stop_token_ids,
        "ignore_eos": True,  # The job lists every token that ends it.
        "lora_adapter": job.adapter,
        "stream": job.sampling.beams == 1,
        "return_finish_reason": True,
        GRAMMAR_FIELD: msgspec.Raw(job.grammar.structural_tag) if job.grammar else None,
    }
    return tokens_request(model, job.token_ids, options)


def tokens_request(model: str, token_ids: Sequence[int], options: dict[str, Any]) -> Any:
    request = ModelInferRequest(model_name=model)
    prompt = request.inputs.add(name="input_ids", datatype="INT32", shape=[len(token_ids)])
    prompt.contents.int_contents.extend(token_ids)
    sampling = request.inputs.add(name="sampling_parameters", datatype="BYTES", shape=[1])
    sampling.contents.bytes_contents.append(msgspec.json.encode(options))
    return request


def outputs_of(response: Any) -> dict[str, bytes]:
    pairs = zip(response.outputs, response.raw_output_contents, strict=True)
    return {output.name: data for output, data in pairs}


class BatchReader:
    """Turns one job's responses back into the batches that the engine gave."""

    def __init__(self, job: Job) -> None:
        self.finished = False
        self._job = job
        self._held: list[list[tuple[int, float]]] = [[] for _ in range(job.sequences)]
        self._echoed = len(job.token_ids) if job.sampling.prompt_logprobs else 0
        self._sent = 0
        self._cached_tokens = 0

    def read(self, response: Any) -> Iterator[TokenBatch]:
        outputs, parameters = outputs_of(response), read_parameters(response)
        self._cached_tokens = parameters.get("cached_tokens", self._cached_tokens)
        self.finished = parameters.get(FINAL, False)
        for held, tokens in zip(self._held, self._tokens(outputs), strict=True):
            held += tokens
        if self.finished:
            accepted = parameters.get("accepted_prediction_tokens", 0)
            for row, reason in enumerate(split_elements(outputs["finish_reason"])):
                yield self._batch(row, "length" if reason == b"length" else "stop", accepted)
        elif not self._must_wait():
            batch = self._batch(0, None, 0)
            self._sent += len(batch.token_ids)
            self._held[0].clear()
            self._echoed = 0
            yield batch

    def _tokens(self, outputs: dict[str, bytes]) -> Iterator[list[tuple[int, float]]]:
        """For each choice."""
        if self._job.sampling.logprobs:
            for element in split_elements(outputs["logprobs"]):
                entries = (item for each in msgspec.json.decode(element) for item in each.items())
                yield [(int(token_id), entry["logprob"]) for token_id, entry in entries]
            return
        ids = np.frombuffer(outputs["output_ids"], "<i4")
        for row in np.split(ids, self._job.sequences):
            yield [(token_id, 0.0) for token_id in row.tolist() if token_id >= 0]

    def _must_wait(self) -> bool:
        """A stop token must come in one batch with the finish, which is a message behind it."""
        tokens = self._held[0][self._echoed :]
        return not tokens or tokens[-1][0] in self._job.sampling.stop_token_ids

    def _batch(
        self, row: int, finish: Literal["stop", "length"] | None, accepted: int
    ) -> TokenBatch:
        prompt, tokens = self._held[row][: self._echoed], self._held[row][self._echoed :]
        return TokenBatch(
            self._job.choice + row,
            tuple(token_id for token_id, _ in tokens),
            finish,
            logprobs=tuple(value for _, value in tokens) if self._job.sampling.logprobs else (),
            accepted_tokens=accepted,
            cached_tokens=0 if self._sent else self._cached_tokens,
            prompt_logprobs=tuple(value for _, value in prompt[1:]),
        )
