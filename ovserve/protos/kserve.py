"""KServe's messages, and the parts of its wire format that servers and clients both need."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from google.protobuf.message_factory import GetMessageClass

from ovserve.protos import load_pool

SERVICE = "inference.GRPCInferenceService"
FINAL = "triton_final_response"
"""The parameter that is true on a request's last message in a stream."""

_POOL = load_pool("kserve")
_PARAMETER_FIELDS = {
    bool: "bool_param",
    int: "int64_param",
    float: "double_param",
    str: "string_param",
}


def message_class(name: str) -> Any:
    return GetMessageClass(_POOL.FindMessageTypeByName(f"inference.{name}"))


ModelInferRequest = message_class("ModelInferRequest")
ModelInferResponse = message_class("ModelInferResponse")
ModelStreamInferResponse = message_class("ModelStreamInferResponse")


def read_parameters(message: Any) -> dict[str, Any]:
    return {
        name: getattr(parameter, field)
        for name, parameter in message.parameters.items()
        if (field := parameter.WhichOneof("parameter_choice"))
    }


def write_parameters(message: Any, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if value is not None:
            setattr(message.parameters[name], _PARAMETER_FIELDS[type(value)], value)


def join_elements(elements: Iterable[bytes]) -> bytes:
    """The raw form of a BYTES tensor."""
    return b"".join(len(element).to_bytes(4, "little") + element for element in elements)


def split_elements(data: bytes) -> Iterator[bytes]:
    """Raises ValueError."""
    end = 0
    while end < len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise ValueError("each BYTES element must follow its length, in 4 little-endian bytes")
        yield data[start:end]
