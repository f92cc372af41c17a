"""KServe's answers, for both transports."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from importlib.metadata import version as package_version

import msgspec

from ovserve.api.fields import Json, quoted
from ovserve.api.kserve.inference import VERSION, Inference, Port
from ovserve.api.kserve.text_reply import OUTPUTS
from ovserve.api.kserve.text_request import INPUTS
from ovserve.server.catalog import Catalog
from ovserve.server.exchange import Exchange
from ovserve.server.ports import describe, takes_payloads
from ovserve.server.slot import Slot
from ovserve.types import Reply, Request, RequestError, Status

METADATA = "kserve/metadata"
"""The operation, in the log, of every call but inference."""


def find(catalog: Catalog, name: str, version: str) -> Slot:
    slot = catalog.find(name)
    if version not in ("", VERSION):
        raise RequestError(
            f"The model {name!r} has no version {quoted(version)}, only {VERSION!r}.",
            status=Status.NOT_FOUND,
            code="model_not_found",
        )
    return slot


def server_metadata() -> Json:
    extensions = ["binary_tensor_data", "generate", "parameters"]
    return {"name": "ovserve", "version": package_version("ovserve"), "extensions": extensions}


def model_metadata(catalog: Catalog, name: str, version: str) -> Json:
    inputs, outputs = signature(find(catalog, name, version))
    return {
        "name": name,
        "versions": [VERSION],
        "platform": "OpenVINO",
        "inputs": msgspec.to_builtins(inputs),
        "outputs": msgspec.to_builtins(outputs),
    }


def signature(slot: Slot) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """A model's inputs and outputs."""
    if not (plan := slot.plan):
        raise RequestError(f"The model {slot.name!r} is not loaded.", status=Status.UNAVAILABLE)
    if not takes_payloads(plan):
        return describe(plan.inputs), describe(plan.outputs)
    generates = any(link.type is Request for node in plan.nodes for link in node.outputs)
    return (INPUTS, OUTPUTS) if generates else ((), ())


def run(
    catalog: Catalog, inference: Inference, exchange: Exchange, *, stream: bool
) -> AsyncGenerator[Reply]:
    find(catalog, inference.model, inference.version)
    return catalog.run(inference.payload(exchange.id, exchange.headers, stream=stream), exchange)


async def run_whole(catalog: Catalog, inference: Inference, exchange: Exchange) -> Reply:
    async with aclosing(run(catalog, inference, exchange, stream=False)) as replies:
        whole = [reply async for reply in replies]
    if len(whole) > 1:
        raise RequestError("The graph gave several replies to one call.", status=Status.INTERNAL)
    return whole[0]
