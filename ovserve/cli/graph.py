"""Draw a graph file as a Mermaid flowchart."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ovserve.calculators import read_plan
from ovserve.graph import mermaid
from ovserve.store.locations import find_graph


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a graph, in .pbtxt form")


def run(arguments: Namespace) -> None:
    print(mermaid(read_plan(find_graph(arguments.file))), end="")
