"""Chooses and loads the backend that a model's options ask for. Runs in the worker."""

from msgspec.structs import replace

from ovserve.engine.backend import Backend, EngineConfig
from ovserve.engine.devices import resolve_device
from ovserve.engine.pipeline import load_continuous


def load_backend(config: EngineConfig) -> Backend:
    options = replace(config.options, device=resolve_device(config.options.device))
    return load_continuous(replace(config, options=options))
