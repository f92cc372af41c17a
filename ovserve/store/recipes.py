"""The optimum-cli arguments for each device and weight format, from `export/recipes.toml`."""

import tomllib

import msgspec
from msgspec import Struct

from ovserve.store.files import read_text
from ovserve.store.locations import shipped
from ovserve.types.errors import LoadError


class Recipe(Struct, frozen=True, kw_only=True):
    default: str
    folder_suffix: str = ""
    formats: dict[str, tuple[str, ...]]


def recipe_for(device: str) -> Recipe:
    """`GPU.1` is a GPU. A list such as `HETERO:GPU,NPU` gets its most demanding device's."""
    text = read_text(shipped("export") / "recipes.toml")
    recipes = msgspec.convert(tomllib.loads(text), dict[str, Recipe])
    return recipes[next((kind for kind in ("NPU", "GPU") if kind in device.upper()), "CPU")]


def quantization_arguments(device: str, weight_format: str) -> tuple[str, ...]:
    formats = recipe_for(device).formats
    if weight_format not in formats:
        raise LoadError(
            f"There is no recipe for {weight_format!r} weights on {device or 'CPU'}. "
            f"Set the weight format to {' or '.join(formats)}."
        )
    return formats[weight_format]
