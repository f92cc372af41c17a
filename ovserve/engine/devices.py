"""The devices on this machine, and what a `device` option means among them."""

import logging
from collections.abc import Sequence

import openvino
from msgspec import Struct

from ovserve.types import LoadError

logger = logging.getLogger(__name__)

DRIVER_HINTS = {
    "GPU": (
        "An Intel GPU needs its compute driver (on Linux: intel-opencl-icd, and membership of "
        "the render group; in Docker: --device /dev/dri)."
    ),
    "NPU": (
        "An Intel NPU needs its driver (on Linux: intel/linux-npu-driver, and membership of "
        "the render group; in Docker: --device /dev/accel)."
    ),
}
# These name no hardware of their own: they choose among, or split a model over, those listed.
VIRTUAL_DEVICES = ("AUTO", "HETERO")


class Device(Struct, frozen=True):
    name: str
    """`CPU`, `NPU`, `GPU`, or `GPU.0` and so on where there are several."""
    description: str = ""
    discrete: bool = False
    memory_bytes: int = 0
    """0 if the device does not say."""

    @property
    def kind(self) -> str:
        return self.name.partition(".")[0]


def present_devices() -> list[Device]:
    core = openvino.Core()
    return [_describe(core, name) for name in core.available_devices]


def default_device(devices: Sequence[Device]) -> str:
    """The discrete GPU with the most memory, else the first integrated one, else the CPU."""
    gpus = [device for device in devices if device.kind == "GPU"]
    discrete = [gpu for gpu in gpus if gpu.discrete]
    if discrete:
        return max(discrete, key=lambda gpu: gpu.memory_bytes).name
    return gpus[0].name if gpus else "CPU"


def resolve_device(wanted: str, devices: Sequence[Device] | None = None) -> str:
    """`wanted` as OpenVINO spells it. Every device that it names must be present."""
    if devices is None:
        devices = present_devices()
    spelled = "".join(wanted.split()).upper()
    if not spelled:
        chosen = default_device(devices)
        logger.info("No device is set; using %s", chosen)
        return chosen

    virtual, _, listed = spelled.partition(":")
    if virtual not in VIRTUAL_DEVICES:
        _require(spelled, devices)
        return spelled
    if not listed:
        if virtual == "HETERO":
            raise LoadError("HETERO needs the devices to split the model over: HETERO:GPU,CPU.")
        return virtual
    for name in listed.split(","):
        if name.startswith("NPU"):
            raise LoadError(f"An NPU cannot be part of {virtual}. Set the device to NPU alone.")
        if not name.startswith("-"):  # AUTO:-CPU rules a device out
            _require(name, devices)
    return spelled


def _require(name: str, devices: Sequence[Device]) -> None:
    # A lone GPU is listed as GPU and answers to GPU.0; among several, GPU means GPU.0.
    if any(name.removesuffix(".0") == device.name.removesuffix(".0") for device in devices):
        return
    present = ", ".join(device.name for device in devices)
    hint = DRIVER_HINTS.get(
        name.partition(".")[0], "Use CPU, GPU, GPU.n, NPU, AUTO or HETERO:GPU,CPU."
    )
    raise LoadError(f"Device {name!r} is not on this machine, which has: {present}. {hint}")


def _describe(core: openvino.Core, name: str) -> Device:
    supported = core.get_property(name, "SUPPORTED_PROPERTIES")
    sizes = [
        core.get_property(name, key)
        for key in ("GPU_DEVICE_TOTAL_MEM_SIZE", "NPU_DEVICE_TOTAL_MEM_SIZE")
        if key in supported
    ]
    return Device(
        name,
        description=core.get_property(name, "FULL_DEVICE_NAME").strip(),
        discrete=(
            "DEVICE_TYPE" in supported
            and core.get_property(name, "DEVICE_TYPE") == openvino.properties.device.Type.DISCRETE
        ),
        memory_bytes=max(sizes, default=0),
    )
