"""Chooses and loads the backend that a model's options ask for. Runs in the worker."""

import logging

from msgspec.structs import replace

from ovserve.engine.backend import Backend, EngineConfig
from ovserve.engine.batching.pipeline import load_continuous
from ovserve.engine.devices import resolve_device
from ovserve.engine.lora.adapters import Adapters
from ovserve.engine.lora.backend import AdapterBackend
from ovserve.engine.speculation.automatic import AutoSpeculation
from ovserve.engine.speculation.drafts import (
    choose_method,
    speculative_config,
    speculative_properties,
)
from ovserve.engine.speculation.methods import DraftCounter, Method
from ovserve.engine.speculation.step_costs import measure_costs
from ovserve.engine.stateful import load_stateful
from ovserve.types import LoadError

logger = logging.getLogger(__name__)


def load_backend(config: EngineConfig) -> Backend:
    _require_text_model(config)
    device = resolve_device(config.options.device)
    method, config = choose_method(replace(config, options=replace(config.options, device=device)))
    options = config.options
    adapters = Adapters(config)

    if _is_stateful(config):
        if method is not Method.PLAIN:
            raise LoadError(
                f"The stateful pipeline (an NPU, or pipeline_type LM) cannot use {method.value}."
            )
        return load_stateful(config, adapters)

    if adapters.names and options.enable_prefix_caching:
        logger.warning("Prefix caching is off, since the cache cannot tell adapters apart")
        config = replace(config, options=replace(options, enable_prefix_caching=False))
    if not options.auto_speculation:
        return _load_batching(config, method, adapters)

    plain = _load_batching(replace(config, draft=None), Method.PLAIN, adapters, memory_share=0.5)
    speculative = _load_batching(config, method, adapters, memory_share=0.5)
    return AutoSpeculation(
        plain,
        speculative,
        method,
        measure_costs(plain, speculative),
        caches_prefixes=config.options.enable_prefix_caching,
    )


def _load_batching(
    config: EngineConfig, method: Method, adapters: Adapters, memory_share: float = 1.0
) -> Backend:
    properties = adapters.properties()
    if method is not Method.PLAIN:
        config = speculative_config(method, config)
        properties |= speculative_properties(method, config)
    continuous = load_continuous(
        config, properties=properties, configure=method.configure, memory_share=memory_share
    )
    backend: Backend = continuous if method is Method.PLAIN else DraftCounter(continuous)
    if adapters.names:
        backend = AdapterBackend(backend, continuous.pipeline, adapters, method.configure)
    return backend


def _is_stateful(config: EngineConfig) -> bool:
    on_npu = config.options.device.startswith("NPU")
    if on_npu and config.options.pipeline_type == "LM_CB":
        raise LoadError("An NPU has no continuous batching. Set pipeline_type to LM or AUTO.")
    return on_npu or config.options.pipeline_type == "LM"


def _require_text_model(config: EngineConfig) -> None:
    path = config.model.path
    if (path / "openvino_text_embeddings_model.xml").is_file():
        raise LoadError(
            f"{path} is a multimodal model, whose pipeline takes no token ids. "
            "Only text models can be served."
        )
    if config.options.pipeline_type not in ("AUTO", "LM", "LM_CB"):
        raise LoadError(
            f"pipeline_type {config.options.pipeline_type} is for multimodal models, and only "
            "text models can be served. Set it to AUTO, LM or LM_CB."
        )
