import asyncio
from pathlib import Path

from ovserve.calculators import parse_plan
from ovserve.graph import Graph

HERE = Path(__file__).parent
PATIENCE = 120
ENDS = 'input_stream: "in" output_stream: "out"\n'
BACK = 'input_stream_info { tag_index: "%s" back_edge: true }'


def node(calculator, inputs="", outputs="", extra="", name="", **options):
    """A node's text. Streams are separated by spaces."""
    fields = [f'calculator: "{calculator}"', extra]
    fields += [f'name: "{name}"'] if name else []
    fields += [f'input_stream: "{stream}"' for stream in inputs.split()]
    fields += [f'output_stream: "{stream}"' for stream in outputs.split()]
    if options:
        values = " ".join(f"{key}: {value}" for key, value in options.items())
        fields.append(f"node_options {{ [type.googleapis.com/Options] {{ {values} }} }}")
    return f" node {{ {' '.join(fields)} }}\n"


def handler(name, *sync_sets):
    sets = " ".join(f"sync_set {{ tag_index: {list(tags)} }}" for tags in sync_sets)
    options = f"options {{ [mediapipe.SyncSetInputStreamHandlerOptions.ext] {{ {sets} }} }}"
    return f'input_stream_handler {{ input_stream_handler: "{name}InputStreamHandler" {options} }}'


def plan(*parts, directory=HERE):
    return parse_plan("".join(parts), directory, "test.pbtxt")


async def load(*parts, directory=HERE):
    log = []
    return await Graph.load(plan(*parts, directory=directory), [log]), log


async def feed(run, values, stream="in"):
    for value in values:
        await run.send(stream, value)
    run.close_inputs()


async def packets(run, values=()):
    feeding = asyncio.create_task(feed(run, values))
    try:
        async with asyncio.timeout(PATIENCE):
            return [packet async for packet in run]
    finally:
        await feeding


async def outputs(run, values=()):
    return [packet.value for packet in await packets(run, values)]


async def turns(count=50):
    """Lets all that needs no thread or timer come to rest."""
    for _ in range(count):
        await asyncio.sleep(0)


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)
