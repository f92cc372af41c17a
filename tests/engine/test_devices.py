import pytest

from ovserve.cli import devices as command
from ovserve.engine.devices import Device, present_devices, resolve_device
from ovserve.types import LoadError

CPU, NPU, GPU = Device("CPU"), Device("NPU"), Device("GPU")
INTEGRATED = Device("GPU.0", memory_bytes=32)
SMALL = Device("GPU.1", discrete=True, memory_bytes=8)
BIG = Device("GPU.2", discrete=True, memory_bytes=16)


@pytest.mark.parametrize(
    ("devices", "chosen"),
    [([CPU, NPU], "CPU"), ([CPU, GPU, NPU], "GPU"), ([CPU, INTEGRATED, SMALL, BIG], "GPU.2")],
)
def test_no_device_means_the_best_gpu_or_else_the_cpu(devices, chosen):
    assert resolve_device(" ", devices) == chosen


@pytest.mark.parametrize(
    ("wanted", "devices", "resolved"),
    [
        (" cpu ", [CPU], "CPU"),
        ("Npu", [CPU, NPU], "NPU"),
        ("gpu.0", [CPU, GPU], "GPU.0"),
        ("GPU", [CPU, INTEGRATED, SMALL], "GPU"),
        ("gpu.1", [CPU, INTEGRATED, SMALL], "GPU.1"),
        ("auto", [CPU], "AUTO"),
        ("AUTO:-GPU", [CPU], "AUTO:-GPU"),
        ("hetero: gpu, cpu", [CPU, GPU], "HETERO:GPU,CPU"),
    ],
)
def test_a_device_is_read_as_typed(wanted, devices, resolved):
    assert resolve_device(wanted, devices) == resolved


@pytest.mark.parametrize(
    ("wanted", "hint"),
    [
        ("NPU", "linux-npu-driver"),
        ("GPU.1", "intel-opencl-icd"),
        ("AUTO:GPU.1,CPU", "intel-opencl-icd"),
        ("cuda", "Use CPU, GPU"),
    ],
)
def test_a_missing_device_fails_with_the_list_and_a_hint(wanted, hint):
    with pytest.raises(LoadError, match=f"which has: CPU, GPU\\..*{hint}"):
        resolve_device(wanted, [CPU, GPU])


@pytest.mark.parametrize(
    ("wanted", "reason"), [("HETERO", "needs the devices"), ("AUTO:NPU,CPU", "NPU alone")]
)
def test_a_virtual_device_that_cannot_work_fails(wanted, reason):
    with pytest.raises(LoadError, match=reason):
        resolve_device(wanted, [CPU, NPU])


def test_the_command_lists_this_machines_devices(capsys):
    command.run(None)
    rows = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.strip()]
    names = [device.name for device in present_devices()]
    assert "CPU" in names
    assert rows[1 : len(names) + 1] == names
