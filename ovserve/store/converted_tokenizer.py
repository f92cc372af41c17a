"""What can be read back from a tokenizer in OpenVINO format, without running it."""

import re
import struct
from pathlib import Path
from xml.etree import ElementTree

from msgspec import Struct

from ovserve.types.errors import LoadError


class AddedToken(Struct, frozen=True):
    id: int
    content: str
    special: bool = False


def runtime_info(folder: Path) -> dict[str, str]:
    """The notes that openvino-tokenizers leaves: the chat template and some token ids."""
    path = folder / "openvino_tokenizer.xml"
    notes = _parse(path).findall("rt_info/*") if path.is_file() else []
    return {note.get("name", note.tag): note.get("value", "") for note in notes}


def added_tokens(folder: Path) -> list[AddedToken]:
    """The tokenizer splits at every added token, and the detokenizer skips the special ones."""
    decoder = _constant_inputs(folder / "openvino_detokenizer.xml", "VocabDecoder")
    if not decoder.keys() >= {1, 2, 3}:
        return []
    begins, ends, text = _integers(decoder[1]), _integers(decoder[2]), decoder[3]
    special = set(_integers(decoder.get(4, b"")))
    splitter = _constant_inputs(folder / "openvino_tokenizer.xml", "SpecialTokensSplit")
    pattern = splitter[max(splitter)].replace(rb"(?:\s*)", b"") if splitter else b""
    markers = {
        re.sub(rb"\\(.)", rb"\1", quoted, flags=re.DOTALL)
        for quoted in re.findall(rb"(?:\\.|[^\\|()])+", pattern, flags=re.DOTALL)
    }
    return [
        AddedToken(index, text[begin:end].decode(errors="replace"), index in special)
        for index, (begin, end) in enumerate(zip(begins, ends, strict=False))
        if index in special or text[begin:end] in markers
    ]


def _constant_inputs(path: Path, operation: str) -> dict[int, bytes]:
    """By port, for the first layer of this type."""
    if not path.is_file():
        return {}
    model = _parse(path)
    layer = model.find(f"layers/layer[@type='{operation}']")
    if layer is None:
        return {}
    constants = {}
    with path.with_suffix(".bin").open("rb") as weights:
        for edge in model.iterfind(f"edges/edge[@to-layer='{layer.get('id')}']"):
            data = model.find(f"layers/layer[@id='{edge.get('from-layer')}'][@type='Const']/data")
            if data is not None:
                weights.seek(int(data.attrib["offset"]))
                constants[int(edge.attrib["to-port"])] = weights.read(int(data.attrib["size"]))
    return constants


def _integers(data: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"<{len(data) // 4}i", data)


def _parse(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(path).getroot()
    except (OSError, ElementTree.ParseError) as error:
        raise LoadError(f"{path} is damaged ({error}). Export the model again.") from error
