"""Embeddings (OpenAI's form) and rerank (Cohere's, as OVMS has it)."""

from typing import Annotated, Any, Literal

import numpy
from msgspec import Meta, Struct

from ovserve.api.fields import Json, Unsupported, each, invalid, read, refuse, unsupported
from ovserve.api.limits import MAX_TEXTS, check_count
from ovserve.api.writing import encode
from ovserve.types import Call, EmbeddingRequest, Embeddings, Relevance, Reply, RerankRequest
from ovserve.types.generation import Positive

_MODEL_LIMIT = "send `truncate: true` to cut at the model's limit"
_SET_IN_GRAPH = "it is an option of the graph"
_UNSUPPORTED = {"truncate_prompt_tokens": Unsupported(_MODEL_LIMIT, (-1,))}
_UNSUPPORTED_IN_EMBEDDINGS = _UNSUPPORTED | {
    "messages": Unsupported("send the text as `input`"),
    "normalize": Unsupported(_SET_IN_GRAPH),
    "use_activation": Unsupported(_SET_IN_GRAPH),
    "add_special_tokens": Unsupported("they are always added", (True,)),
    "embed_dtype": Unsupported("vectors are float32", ("float32",)),
    "endianness": Unsupported("vectors are little-endian", ("little", "native")),
}
_UNSUPPORTED_IN_RERANK = _UNSUPPORTED | {
    "max_tokens_per_doc": Unsupported(_MODEL_LIMIT),
    "max_chunks_per_doc": Unsupported(_MODEL_LIMIT),
    "rank_fields": Unsupported("only a document's `text` is ranked", ([], ["text"])),
    "use_activation": Unsupported("scores are always from 0 to 1", (True,)),
}


class _Truncating(Struct, kw_only=True):
    truncate: bool | None = None
    truncate_prompt_tokens: int | None = None

    @property
    def truncation(self) -> bool | None:
        return True if self.truncate_prompt_tokens else self.truncate


class _Embed(_Truncating):
    input: str | Annotated[list[Any], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None


class _Rerank(_Truncating):
    query: Annotated[str, Meta(min_length=1)]
    documents: Annotated[list[Any], Meta(min_length=1)]
    top_n: Annotated[int, Meta(ge=0)] = 0
    """0 is all of them."""
    return_documents: bool = False


class _Document(Struct):
    text: str


def parse_embeddings(call: Call) -> EmbeddingRequest:
    _expect_operation(call, "embeddings")
    refuse(call.fields, _UNSUPPORTED_IN_EMBEDDINGS)
    body = read(call.fields, _Embed)
    if isinstance(body.input, str):
        texts = [_read_text(body.input, "input")]
    else:
        _refuse_token_ids(body.input[0])
        check_count(len(body.input), MAX_TEXTS, "input", "texts")
        texts = [_read_text(*item) for item in each(body.input, "input")]
    return EmbeddingRequest(call=call, texts=tuple(texts), truncate=body.truncation)


def _refuse_token_ids(first: Any) -> None:
    if isinstance(first, int | list):
        remedy = "send text (in LangChain, set `check_embedding_ctx_length=False`)"
        raise unsupported("input", f"it holds token ids, perhaps of another tokenizer; {remedy}")


def _read_text(value: Any, where: str) -> str:
    if not (text := read(value, str, where)):
        raise invalid(where, "it is empty")
    return text


def embeddings_reply(request: EmbeddingRequest, embeddings: Embeddings) -> Reply:
    body = read(request.call.fields, _Embed)
    data = []
    for index, vector in enumerate(embeddings.vectors):
        floats = numpy.frombuffer(vector, "<f4")
        if body.dimensions not in (None, len(floats)):
            raise unsupported("dimensions", f"this model's vectors have {len(floats)}")
        # msgspec writes bytes as base64.
        embedding = vector if body.encoding_format == "base64" else floats.tolist()
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    model, usage = request.call.payload.model, _usage(embeddings.prompt_tokens)
    return Reply(encode({"object": "list", "model": model, "data": data, "usage": usage}))


def parse_rerank(call: Call) -> RerankRequest:
    _expect_operation(call, "rerank")
    refuse(call.fields, _UNSUPPORTED_IN_RERANK)
    body = read(call.fields, _Rerank)
    check_count(len(body.documents), MAX_TEXTS, "documents")
    documents = tuple(
        value if isinstance(value, str) else read(value, _Document, where).text
        for value, where in each(body.documents, "documents")
    )
    return RerankRequest(call=call, query=body.query, documents=documents, truncate=body.truncation)


def rerank_reply(request: RerankRequest, relevance: Relevance) -> Reply:
    body, payload = read(request.call.fields, _Rerank), request.call.payload
    ranked = sorted(enumerate(relevance.scores), key=lambda entry: -entry[1])
    results = []
    for index, score in ranked[: body.top_n or None]:
        result: Json = {"index": index, "relevance_score": score}
        if body.return_documents:
            result["document"] = {"text": request.documents[index]}
        results.append(result)
    fields = {"id": f"rerank-{payload.id}", "model": payload.model, "results": results}
    return Reply(encode(fields | {"usage": _usage(relevance.prompt_tokens)}))


def _expect_operation(call: Call, operation: str) -> None:
    if call.payload.operation != operation:
        raise invalid("model", f"it serves {operation}, not {call.payload.operation}")


def _usage(prompt_tokens: int) -> Json:
    return {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens}
