"""List the devices that models can run on."""

from argparse import ArgumentParser, Namespace

from rich.console import Console
from rich.table import Table
from rich.text import Text


def configure(parser: ArgumentParser) -> None:
    pass


def run(arguments: Namespace) -> None:
    # Imported here so that the other commands start without OpenVINO.
    from ovserve.engine.devices import DRIVER_HINTS, default_device, present_devices

    devices = present_devices()
    default = default_device(devices)
    table = Table("Device", "Name", "Memory", "", box=None, pad_edge=False)
    for device in devices:
        memory = f"{device.memory_bytes / 2**30:.1f} GiB" if device.memory_bytes else "-"
        note = "default" if device.name == default else ""
        table.add_row(device.name, Text(device.description), memory, note)

    console = Console(highlight=False)
    console.print(table)
    for kind, hint in DRIVER_HINTS.items():
        if all(device.kind != kind for device in devices):
            console.print(f"\nNo {kind} was found. {hint}")
