"""GenAI's tokenizer, made safe for a server: it never truncates, and never holds the GIL long."""

import struct
import tempfile
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import openvino_genai

from ovserve.text.decoding import ByteDecoder, Decoder, StreamerDecoder
from ovserve.text.gguf import export_tokenizer
from ovserve.text.markers import WORD_BEFORE_SPACE, WORD_END, Markers
from ovserve.text.vocabulary import Vocabulary, read_vocabulary
from ovserve.types import LoadError, ModelInfo, RequestError

# GenAI holds the GIL while it encodes, and keeps buffers of some 30 bytes a character. So longer
# text is encoded in parts.
WINDOW = 16_384

_FILES = ("openvino_tokenizer.xml", "openvino_detokenizer.xml")
# The cores belong to the engine.
_PROPERTIES = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}


class Tokenizer:
    """Thread-safe."""

    def __init__(self, info: ModelInfo) -> None:
        try:
            self._genai, self._vocabulary, self._opening = _load(info.path)
        except (RuntimeError, OSError, SyntaxError, LookupError, struct.error) as error:
            raise LoadError(f"Cannot load the tokenizer of {info.path}: {error}") from error
        self.special_token_ids = info.special_token_ids
        self.pad_token_id = max(0, int(self._genai.get_pad_token_id()))
        self._added = Markers(info.added_tokens)
        self._anchors = {anchor: self._ids(anchor) for anchor in ("a", "\x01")}

        bare = self._anchors["a"]
        wrapped = self._ids("a", add_special_tokens=True)
        start = wrapped.index(bare[0])
        self._opening += tuple(wrapped[:start])
        self._closing = tuple(wrapped[start + len(bare) :])

        # Older exports and GGUF files have a length built in, past which they drop tokens.
        long, longer = (len(self._ids("1 a\n" * count)) for count in (WINDOW, WINDOW + 1))
        self._truncates_at = long if long == longer else None

    def encode(
        self, text: str, *, add_special_tokens: bool = False, cuts: Sequence[int] = ()
    ) -> tuple[int, ...]:
        """No token spans one of the ascending `cuts`, so a marker that is cut stays text."""
        ids = list(self._opening) if add_special_tokens else []
        for start, end in pairwise([0, *cuts, len(text)]):
            for part in self._encode_span(text, start, end):
                ids += part
        if add_special_tokens:
            ids += self._closing
        return tuple(ids)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        if skip_special_tokens:
            ids = [each for each in ids if each not in self.special_token_ids]
        if self._vocabulary is None:
            return str(self._genai.decode(list(ids), skip_special_tokens=False)) if ids else ""
        decoder = self.decoder(continuing=False)
        return "".join(map(decoder.write, ids)) + decoder.flush()

    def piece(self, token_id: int) -> bytes:
        """The token as it reads in the middle of a text."""
        if self._vocabulary is None:
            anchor = self._anchors["a"]
            return self.decode([*anchor, token_id]).removeprefix(self.decode(anchor)).encode()
        pieces = self._vocabulary.pieces
        return pieces[token_id] if token_id < len(pieces) else b""

    def decoder(self, *, continuing: bool) -> Decoder:
        """`continuing`: the tokens follow other text, so a leading space is part of them."""
        if self._vocabulary is None:
            return StreamerDecoder(self._genai, self._anchors["a"][-1], continuing=continuing)
        return ByteDecoder(self._vocabulary, continuing=continuing)

    def _encode_span(self, text: str, start: int, end: int) -> Iterator[list[int]]:
        if start == end:
            return
        if end - start <= WINDOW:
            ids = self._whole(text[start:end], continuing=start > 0)
            if ids is not None:
                yield ids
                return
        middle = self._seam(text, start, end)
        yield from self._encode_span(text, start, middle)
        yield from self._encode_span(text, middle, end)

    def _whole(self, text: str, *, continuing: bool) -> list[int] | None:
        """None if GenAI truncated the text."""
        # SentencePiece puts a space before a text. An anchor takes it, unless the two merge.
        attempts = [*self._anchors.items(), ("", [])] if continuing else [("", [])]
        for anchor, anchor_ids in attempts:
            ids = self._ids(anchor + text)
            if len(ids) == self._truncates_at:
                return None
            if ids[: len(anchor_ids)] == anchor_ids:
                break
        return ids[len(anchor_ids) :]

    def _seam(self, text: str, start: int, end: int) -> int:
        """A position near the middle where a cut leaves the tokens as they are, if there is one."""
        middle = (start + end) // 2
        reach = min(WINDOW // 2, (end - start) // 4)
        for pattern in (WORD_BEFORE_SPACE, WORD_END):
            for word in pattern.finditer(text, middle - reach, middle + reach):
                if not self._added.around(text, word.end()):
                    return word.end()
        marker = self._added.around(text, middle)
        return marker[0] if marker and marker[0] > start else middle

    def _ids(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("The text holds half of a UTF-16 surrogate pair.") from None
        encoded = self._genai.encode(text, add_special_tokens=add_special_tokens)
        return list(encoded.input_ids.data[0].tolist())


def _load(path: Path) -> tuple[Any, Vocabulary | None, tuple[int, ...]]:
    if path.is_file():
        with tempfile.TemporaryDirectory(prefix="ovserve-", ignore_cleanup_errors=True) as folder:
            opening = export_tokenizer(path, Path(folder))
            return *_load_folder(Path(folder)), opening
    return *_load_folder(path), ()


def _load_folder(folder: Path) -> tuple[Any, Vocabulary | None]:
    for name in _FILES:
        if not (folder / name).is_file():
            raise LoadError(
                f"{folder} has no {name}. Export the model again with `ovserve export`, or with "
                "optimum-cli and openvino-tokenizers installed."
            )
    return openvino_genai.Tokenizer(folder, **_PROPERTIES), read_vocabulary(folder / _FILES[1])
