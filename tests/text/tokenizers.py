"""Small real tokenizers of the kinds that the test models lack, built with openvino-tokenizers."""

import openvino
from openvino_tokenizers import tokenizer_pipeline as steps
from openvino_tokenizers.constants import UTF8ReplaceMode
from openvino_tokenizers.utils import change_inputs_type, change_outputs_type

from ovserve.types import ModelInfo

O200K_WORDS = "|".join(
    [
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
FEW_PIECES = [*(bytes([value]) for value in range(256)), b"in", b" t"]


def byte_level(folder, markers, pieces=FEW_PIECES, *, tidies_spaces=False, **info):
    """`pieces` are in order of rank. `markers` maps each added token to its id."""
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in ranks and piece[cut:] in ranks
    ]
    encoding = [
        steps.RegexSplitStep(O200K_WORDS, behaviour="isolate"),
        steps.BPETokenizationStep(list(pieces), merges, added_tokens=dict(markers)),
    ]
    tidying = [steps.RegexDecodingStep.clean_up_tokenization_spaces()] if tidies_spaces else []
    return _saved(folder, markers, encoding, [], [steps.FuseStep(), *tidying], info)


def sentencepiece(folder, *, tidies_spaces=False, **info):
    """As Llama 2's: a space goes before the text, and is taken off again in decoding."""
    markers = {"<unk>": 0, "<s>": 1, "</s>": 2}
    words = ["▁a", "▁t", "he", "▁the", "▁▁", "in"]
    pieces = [*markers, *(f"<0x{value:02X}>" for value in range(256)), "▁"]
    pieces += [*map(chr, range(33, 127)), *words]
    merges = ["▁ a", "▁ t", "h e", "▁t he", "▁ ▁", "i n"]
    encoding = [
        steps.RegexNormalizationStep.prepend_regex("▁"),
        steps.RegexNormalizationStep.replace_spaces_metaspace(),
        steps.BPETokenizationStep(
            pieces, merges, "<unk>", byte_fallback=True, added_tokens=dict(markers)
        ),
    ]
    decoding = [
        steps.RegexDecodingStep.replace_sp_spaces(),
        steps.ByteFallbackStep(),
        steps.FuseStep(),
        steps.RegexDecodingStep.strip_forward_space(),
    ]
    if tidies_spaces:
        decoding.append(steps.RegexDecodingStep.clean_up_tokenization_spaces())
    return _saved(folder, markers, encoding, [steps.AddToken("<s>", 1)], decoding, info)


def _saved(folder, markers, encoding, opening, decoding, info):
    pipeline = steps.TokenizerPipeline()
    pipeline.add_steps(
        [
            steps.SpecialTokensSplit.from_string_iter(markers),
            *encoding,
            steps.TruncationStep(2**20),
            steps.CombineSegmentsStep([*opening, steps.Sequence()]),
            steps.PaddingStep(_token_id=0),
            steps.VocabDecoderStep(skip_tokens=list(markers.values())),
            *decoding,
            steps.UTF8ValidateStep(UTF8ReplaceMode.REPLACE),
        ]
    )
    tokenizer = pipeline.get_tokenizer_ov_subgraph()
    tokenizer.outputs[0].tensor.add_names({"input_ids"})
    tokenizer.outputs[-1].tensor.add_names({"attention_mask"})
    models = {
        "tokenizer": change_outputs_type(tokenizer, openvino.Type.i64),
        "detokenizer": change_inputs_type(
            pipeline.get_detokenizer_ov_subgraph(), openvino.Type.i64
        ),
    }
    for name, model in models.items():
        model.set_rt_info("2026.4", "openvino_tokenizers_version")
        openvino.save_model(model, folder / f"openvino_{name}.xml")
    return ModelInfo(
        path=folder,
        context_length=8192,
        vocab_size=len(encoding[-1].vocab),
        added_tokens=markers,
        special_token_ids=frozenset(markers.values()),
        **info,
    )
