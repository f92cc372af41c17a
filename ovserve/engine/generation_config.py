"""A job's sampling, as GenAI spells it."""

import logging
import secrets

from openvino_genai import GenerationConfig, StructuredOutputConfig

from ovserve.types import Job, RequestError

logger = logging.getLogger(__name__)

# GenAI adds the model's EOS token to a request that names none, and its beam search does not
# read `ignore_eos`. An id that no vocabulary has answers both.
_NO_TOKEN = 2**31 - 1


def generation_config(job: Job) -> GenerationConfig:
    """Raises `RequestError` for what GenAI would ignore or get wrong."""
    sampling = job.sampling
    config = GenerationConfig()
    config.apply_chat_template = False
    # GenAI cannot generate nothing, so the caller drops that token.
    config.max_new_tokens = max(sampling.max_tokens, 1)

    if sampling.stop_token_ids and not sampling.ignore_eos:
        config.stop_token_ids = set(sampling.stop_token_ids)
        config.set_eos_token_id(sampling.stop_token_ids[0])
        config.min_new_tokens = min(sampling.min_tokens, sampling.max_tokens)
    else:
        config.set_eos_token_id(_NO_TOKEN)

    if sampling.beams > 1:
        _search_beams(config, job)
    else:
        _choose_tokens(config, job)

    if grammar := job.grammar:
        conflict = _grammar_conflict(job)
        if not conflict:
            config.structured_output_config = StructuredOutputConfig(
                structural_tags_config=grammar.structural_tag
            )
        elif grammar.optional:
            logger.info("Answering unguided, as the request sets `%s`", conflict)
        else:
            message = f"`{grammar.param}` cannot be combined with `{conflict}`."
            raise RequestError(message, param=grammar.param)
    return config


def _choose_tokens(config: GenerationConfig, job: Job) -> None:
    sampling = job.sampling
    config.frequency_penalty = sampling.frequency_penalty
    config.presence_penalty = sampling.presence_penalty
    config.repetition_penalty = sampling.repetition_penalty
    config.logprobs = int(sampling.logprobs)
    # Near zero, dividing by the temperature overflows and GenAI draws any token at all.
    if sampling.temperature < 1e-5 or sampling.top_p < 1e-9 or sampling.top_k == 1:
        return
    config.do_sample = True
    config.temperature = sampling.temperature
    config.top_p = sampling.top_p
    config.min_p = min(sampling.min_p, 1 - 1e-6)  # As a float32 it must stay below 1.
    if sampling.top_k > 0:
        config.top_k = sampling.top_k
    config.rng_seed = secrets.randbits(32) if sampling.seed is None else sampling.seed


def _search_beams(config: GenerationConfig, job: Job) -> None:
    sampling = job.sampling
    unsupported = {
        "frequency_penalty": sampling.frequency_penalty != 0,
        "presence_penalty": sampling.presence_penalty != 0,
        "repetition_penalty": sampling.repetition_penalty != 1,
        "min_tokens": sampling.min_tokens > 0,
    }
    for name, is_set in unsupported.items():
        if is_set:
            raise RequestError(f"Beam search (`best_of`) cannot honour `{name}`.", param=name)
    config.num_beams = sampling.beams
    config.num_return_sequences = job.sequences
    config.length_penalty = sampling.length_penalty


def _grammar_conflict(job: Job) -> str | None:
    """A finished grammar allows only a stop token, and beam search never consults it."""
    sampling = job.sampling
    if sampling.beams > 1:
        return "best_of"
    if sampling.ignore_eos or not sampling.stop_token_ids:
        return "ignore_eos"
    return "min_tokens" if sampling.min_tokens else None
