"""Build GenAI's continuous batching pipeline from a model's options."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import openvino_genai as genai

from ovserve.engine.backend import EngineConfig
from ovserve.engine.continuous import ContinuousBackend
from ovserve.engine.generation_config import generation_config
from ovserve.types import Job, LlmOptions, LoadError, Sampling
from ovserve.types.options import CacheEviction, SparseAttention

DEFAULT_BATCH_TOKENS = 256


def load_continuous(
    config: EngineConfig,
    *,
    properties: Mapping[str, Any] = {},
    configure: Callable[[Job], genai.GenerationConfig] = generation_config,
    memory_share: float = 1.0,
) -> ContinuousBackend:
    try:
        pipeline = genai.ContinuousBatchingPipeline(
            config.model.path,
            scheduler_config(config.options),
            config.options.device,
            {**plugin_properties(config), **properties},
        )
    except RuntimeError as error:
        raise LoadError(f"OpenVINO cannot load {config.model.path}: {error}") from error
    backend = ContinuousBackend(pipeline, configure)
    backend.submit(0, Job(token_ids=(0,) * 8, sampling=Sampling(max_tokens=2)))
    while backend.busy:
        backend.step()
    return backend


def plugin_properties(config: EngineConfig) -> dict[str, Any]:
    return dict(json.loads(config.options.plugin_config or "{}"))


def scheduler_config(options: LlmOptions, *, blocks: int = 0) -> genai.SchedulerConfig:
    """`blocks` fixes the KV cache's size in place of `options.cache_size`."""
    config = genai.SchedulerConfig()
    config.max_num_batched_tokens = options.max_num_batched_tokens or DEFAULT_BATCH_TOKENS
    config.max_num_seqs = options.max_num_seqs
    config.num_kv_blocks = blocks
    config.cache_size = 0 if blocks else options.cache_size
    config.dynamic_split_fuse = options.dynamic_split_fuse
    config.enable_prefix_caching = options.enable_prefix_caching
    if options.cache_interval_multiplier is not None:
        config.cache_interval_multiplier = options.cache_interval_multiplier
    if options.cache_eviction_config:
        config.use_cache_eviction = True
        config.cache_eviction_config = _eviction(options.cache_eviction_config)
    if options.sparse_attention_config:
        config.use_sparse_attention = True
        config.sparse_attention_config = _sparse_attention(options.sparse_attention_config)
    return config


def _eviction(options: CacheEviction) -> genai.CacheEvictionConfig:
    config = genai.CacheEvictionConfig(
        options.start_size,
        options.recent_size,
        options.max_cache_size,
        getattr(genai.AggregationMode, options.aggregation_mode),
        options.apply_rotation,
        options.snapkv_window_size,
    )
    if crush := options.kv_crush_config:
        anchor = getattr(genai.KVCrushAnchorPointMode, crush.anchor_point_mode)
        config.kvcrush_config = genai.KVCrushConfig(crush.budget, anchor, crush.rng_seed)
    return config


def _sparse_attention(options: SparseAttention) -> genai.SparseAttentionConfig:
    given = {name: getattr(options, name) for name in options.__struct_fields__}
    given["mode"] = getattr(genai.SparseAttentionMode, options.mode)
    return genai.SparseAttentionConfig(
        **{name: value for name, value in given.items() if value is not None}
    )
