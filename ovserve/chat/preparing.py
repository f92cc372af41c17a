"""Turns a request into one model's prompt and jobs, applying its defaults and limits."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ovserve.chat.model import ChatModel
from ovserve.types import Encoded, Job, Prompt, Request, RequestError, Sampling

SEED_RANGE = 2**32


def prepare(model: ChatModel, request: Request) -> Prompt:
    """Blocks, since it renders and tokenizes."""
    inputs = tuple(_encode(model, request))
    pad_token_id = model.tokenizer.pad_token_id
    if request.task == "tokenize":
        return Prompt(request, inputs, pad_token_id=pad_token_id)

    if request.messages:
        request = replace(request, stop=(*request.stop, *model.renderer.stop_strings))
    adapter = _adapter(model, request)
    jobs: list[Job] = []
    for index, encoded in enumerate(inputs):
        job = Job(
            token_ids=encoded.token_ids,
            sampling=_sampling(model, request, len(encoded.token_ids)),
            grammar=model.format.grammar(
                request, encoded.text, guided=model.options.enable_tool_guided_generation
            ),
            adapter=adapter,
            choice=index * request.n,
        )
        jobs += _choices(job, request.n)
    return Prompt(request, inputs, tuple(jobs), pad_token_id)


def _encode(model: ChatModel, request: Request) -> Iterator[Encoded]:
    if request.messages:
        if request.rendering.template and not model.settings.allow_request_chat_template:
            raise RequestError(
                "chat_template is refused unless the server runs with "
                "--allow_request_chat_template.",
                param="chat_template",
            )
        yield model.renderer.render(request)
    for prompt in request.prompts:
        if isinstance(prompt, str):
            special = request.add_special_tokens is not False
            yield Encoded(prompt, model.tokenizer.encode(prompt, add_special_tokens=special))
        else:
            _check_vocabulary(model, prompt, "tokens" if request.task == "tokenize" else "prompt")
            yield Encoded(model.tokenizer.decode(prompt), prompt)


def _check_vocabulary(model: ChatModel, token_ids: Sequence[int], param: str) -> None:
    """The engine would accept any id, and answer nonsense."""
    size = model.info.vocab_size
    for token_id in token_ids:
        if not 0 <= token_id < size:
            raise RequestError(
                f"{param} holds the token id {token_id}; this model's are 0 to {size - 1}.",
                param=param,
            )


def _adapter(model: ChatModel, request: Request) -> str | None:
    known = [adapter.name for adapter in model.options.lora_adapter]
    name = request.call.payload.model
    as_model = name if name in known else None
    if request.adapter is None:
        return as_model
    if request.adapter not in known:
        raise RequestError(
            f"Unknown lora_adapter {request.adapter!r}. Known: {', '.join(known) or 'none'}.",
            param="lora_adapter",
        )
    if as_model not in (None, request.adapter):
        raise RequestError(
            f"model names the adapter {as_model!r}, but lora_adapter is {request.adapter!r}.",
            param="lora_adapter",
        )
    return request.adapter


def _sampling(model: ChatModel, request: Request, prompt_tokens: int) -> Sampling:
    asked = model.info.sampling_defaults | request.sampling
    sampling = Sampling(**asked | {"max_tokens": _max_tokens(model, request, prompt_tokens)})
    _check_vocabulary(model, sampling.stop_token_ids, "stop_token_ids")
    if sampling.min_tokens > sampling.max_tokens:
        raise RequestError(
            f"min_tokens is {sampling.min_tokens}, but at most {sampling.max_tokens} tokens "
            "may be generated.",
            param="min_tokens",
        )
    if sampling.beams > model.options.best_of_limit:
        raise RequestError(
            f"best_of is {sampling.beams}; the limit is {model.options.best_of_limit}.",
            param="best_of",
        )

    stop_token_ids = set(sampling.stop_token_ids)
    if not sampling.ignore_eos:
        stop_token_ids.update(model.info.eos_token_ids)
        if request.messages:
            stop_token_ids.update(model.renderer.stop_token_ids)
    # The engine's ignore_eos would also ignore the request's own stop tokens.
    return replace(
        sampling, stop_token_ids=tuple(sorted(stop_token_ids)), ignore_eos=not stop_token_ids
    )


def _max_tokens(model: ChatModel, request: Request, prompt_tokens: int) -> int:
    prompt_param = "messages" if request.messages else "prompt"
    if not prompt_tokens:
        raise RequestError("The prompt is empty.", param=prompt_param)

    asked: int | None = request.sampling.get("max_tokens")
    limit = model.options.max_tokens_limit
    if asked and limit and asked > limit:
        raise RequestError(f"max_tokens is {asked}; the limit is {limit}.", param="max_tokens")

    context = model.info.context_length
    room = context - prompt_tokens
    if room < (1 if asked is None else asked):
        answer = "leaves no room for an answer" if asked is None else f"max_tokens is {asked}"
        raise RequestError(
            f"This model's maximum context length is {context} tokens, but the prompt has "
            f"{prompt_tokens} and {answer}.",
            param=prompt_param,
            code="context_length_exceeded",
        )
    if asked is not None:
        return asked
    default: int = model.info.sampling_defaults.get("max_tokens", room)
    return min(default, room, limit or room)


def _choices(job: Job, count: int) -> Iterator[Job]:
    """Sampled choices are separate jobs, so that each streams and stops alone."""
    if job.sampling.beams > 1:
        yield replace(job, sequences=count)
        return
    seed = job.sampling.seed
    for offset in range(count):
        derived = None if seed is None else (seed + offset) % SEED_RANGE
        yield replace(job, choice=job.choice + offset, sampling=replace(job.sampling, seed=derived))
