"""The list of models."""

from collections.abc import Iterable

from ovserve.api.fields import Json
from ovserve.api.writing import encode


def model_list(names: Iterable[str], created: int) -> bytes:
    return encode({"object": "list", "data": [_entry(name, created) for name in names]})


def model_entry(name: str, created: int) -> bytes:
    return encode(_entry(name, created))


def _entry(name: str, created: int) -> Json:
    return {"id": name, "object": "model", "created": int(created), "owned_by": "ovserve"}
