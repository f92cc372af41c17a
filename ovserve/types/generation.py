"""What flows between a request and its events: the prompt, the engine's jobs, tokens and text."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ovserve.types.events import Token
from ovserve.types.request import Request

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[int, Meta(ge=1, lt=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class Sampling(Struct, frozen=True, kw_only=True):
    """How tokens are chosen. `msgspec.convert` enforces the ranges."""

    max_tokens: Count = 16
    min_tokens: Count = 0
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    """0 is greedy."""
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] = 40
    """-1 and 0 keep every token."""
    min_p: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] = 1.0
    length_penalty: Annotated[float, Meta(ge=-100, le=100)] = 1.0
    seed: Annotated[int, Meta(ge=0, lt=2**32)] | None = None
    """Unset: the engine draws one."""
    beams: Positive = 1
    stop_token_ids: tuple[Count, ...] = ()
    """In a job, every token that ends it. The engine adds none of its own."""
    ignore_eos: bool = False
    logprobs: bool = False
    prompt_logprobs: bool = False
    num_assistant_tokens: Positive | None = None
    assistant_confidence_threshold: Annotated[float, Meta(gt=0, le=1)] | None = None
    max_ngram_size: Positive | None = None


class Grammar(Struct, frozen=True):
    structural_tag: str
    """XGrammar's JSON: `{"type": "structural_tag", "format": ...}`."""
    param: str
    """The field to name if the engine refuses it."""
    optional: bool = False
    """If refused, generate without it."""


class Job(Struct, frozen=True, kw_only=True):
    """All that an engine knows of a request."""

    token_ids: tuple[int, ...]
    sampling: Sampling
    grammar: Grammar | None = None
    adapter: str | None = None
    choice: int = 0
    sequences: int = 1
    """Above 1 only in beam search, whose results are the choices from `choice` on."""


class Encoded(Struct, frozen=True):
    """A prompt as text and as token ids."""

    text: str
    token_ids: tuple[int, ...]


class Prompt(Struct, frozen=True):
    """A request made ready for one model. Choice `i` continues `inputs[i // request.n]`."""

    request: Request
    inputs: tuple[Encoded, ...]
    jobs: tuple[Job, ...] = ()
    """Empty when the task is `tokenize`."""
    pad_token_id: int = 0
    turn_ends: tuple[str, ...] = ()
    """Strings that end an answer as a stop token does, for a model with no chat template."""


class TokenBatch(Struct, frozen=True, array_like=True):
    """The tokens that one engine step gave one choice. A stop token is included."""

    choice: int
    token_ids: tuple[int, ...]
    finish: Literal["stop", "length"] | None = None
    logprobs: tuple[float, ...] = ()
    accepted_tokens: int = 0
    """How many of these tokens speculation proposed."""
    cached_tokens: int = 0
    """Like the fields below, set on a choice's first batch only."""
    queue_seconds: float = 0.0
    prompt_logprobs: tuple[float, ...] = ()
    """For each prompt token after the first."""


class TextPiece(Struct, frozen=True):
    """A batch as text. It may be empty, and may hold the model's markup."""

    text: str
    batch: TokenBatch
    finish: Literal["stop", "length"] | None = None
    stop_string: str | None = None
    tokens: tuple[Token, ...] = ()
    """Set when the request asks for tokens or log-probabilities."""
