"""OpenAI's completions: the request."""

from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from ovserve.api.fields import Unsupported, each, invalid, read, refuse, unsupported
from ovserve.api.limits import MAX_CHOICES, check_count
from ovserve.api.openai_reply import ReplyOptions
from ovserve.api.sampling import NO_ALTERNATIVES, base_request
from ovserve.types import Call, Request
from ovserve.types.generation import Count

_UNSUPPORTED = {
    "suffix": Unsupported("put the model's own fill-in-the-middle markers in `prompt`", ("",)),
    "tools": Unsupported("use the chat route", ([],)),
}
_ONE_PROMPT: Any = str | tuple[Count, ...]


class _Completion(Struct):
    prompt: str | list[Any]
    logprobs: bool | Annotated[int, Meta(ge=0)] = False


def parse_completion(call: Call) -> Request:
    refuse(call.fields, _UNSUPPORTED)
    # The shared options come first, so that `prompt_embeds` is refused by name.
    logprobs = call.fields.get("logprobs")
    request = base_request(call, logprobs=logprobs is not None and logprobs is not False)
    completion = read(call.fields, _Completion)
    if completion.logprobs > 1:
        raise unsupported("logprobs", f"{NO_ALTERNATIVES}, so the most is 1")
    prompts = _read_prompts(completion.prompt)
    check_count(len(prompts) * request.n, MAX_CHOICES, "n", "choices over all prompts")
    return replace(
        request, prompts=prompts, return_tokens=read(call.fields, ReplyOptions).return_token_ids
    )


def _read_prompts(value: str | list[Any]) -> tuple[str | tuple[int, ...], ...]:
    if isinstance(value, str) or not value or isinstance(value[0], int):
        return (_read_prompt(value, "prompt"),)
    check_count(len(value), MAX_CHOICES, "prompt", "prompts")
    return tuple(_read_prompt(*item) for item in each(value, "prompt"))


def _read_prompt(value: Any, where: str) -> str | tuple[int, ...]:
    prompt: str | tuple[int, ...] = read(value, _ONE_PROMPT, where)
    if not prompt:
        raise invalid(where, "it is empty")
    return prompt
