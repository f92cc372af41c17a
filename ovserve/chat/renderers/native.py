"""What the native layouts share."""

from ovserve.types import LoadError, ModelInfo


def find_marker(info: ModelInfo, layout: str, *spellings: str) -> str:
    """The first spelling that is a token of the model."""
    for spelling in spellings:
        if spelling in info.added_tokens:
            return spelling
    raise LoadError(
        f"{info.path} looks like a model of the {layout} family, but its tokenizer has no token "
        f"{' or '.join(spellings)}. Export it again with its own tokenizer files."
    )
