"""What a model's files say about it."""

from pathlib import Path
from typing import Any

from msgspec import Struct


class ModelInfo(Struct, frozen=True, kw_only=True):
    path: Path
    """A folder in OpenVINO format, or a GGUF file."""
    model_type: str = ""
    context_length: int
    vocab_size: int
    eos_token_ids: tuple[int, ...] = ()
    sampling_defaults: dict[str, Any] = {}
    """From `generation_config.json`, under the names of `Sampling`."""
    chat_templates: dict[str, str] = {}
    """By name: `default`, and perhaps `tool_use`."""
    response_template: dict[str, Any] | None = None
    named_tokens: dict[str, str] = {}
    """`bos_token`, `eos_token` and the like, as a chat template sees them."""
    added_tokens: dict[str, int] = {}
    """Every marker that the tokenizer matches whole, special or not."""
    special_token_ids: frozenset[int] = frozenset()
    config: dict[str, Any] = {}
    """`config.json`, or a GGUF file's equivalents under the same names."""

    @property
    def is_recurrent(self) -> bool:
        layers = str(self.config.get("layer_types"))
        return any(kind in layers for kind in ("linear", "mamba", "conv"))
