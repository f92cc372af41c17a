"""What a model is for."""

from pathlib import Path
from typing import Literal

from ovserve.store.files import optional_object

Task = Literal["text_generation", "embeddings", "rerank"]

POOLING_CONFIG = "1_Pooling/config.json"


def infer_task(path: Path) -> Task:
    """From the configuration files, which a checkpoint and its export share."""
    if path.is_file():
        return "text_generation"
    architectures = str(optional_object(path / "config.json").get("architectures", ""))
    if "ForSequenceClassification" in architectures:
        return "rerank"
    if (path / POOLING_CONFIG).is_file():
        return "embeddings"
    if not architectures or any(
        head in architectures for head in ("CausalLM", "LMHead", "Generation", "Draft", "ChatModel")
    ):
        return "text_generation"
    return "embeddings"
