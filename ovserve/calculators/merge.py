"""Joins the branches of a graph."""

from collections.abc import Iterator
from typing import TypeVar

from ovserve.graph import Calculator, Inputs, Output, Packet

T = TypeVar("T")


class MergeCalculator(Calculator):
    """Passes on every packet of every input as it arrives. No branch waits for another.

    node { calculator: "MergeCalculator" input_stream: ["a", "b"] output_stream: "merged" }
    """

    input_handler = "ImmediateInputStreamHandler"

    branches = Inputs(T, tag="")
    merged = Output(T, tag="")

    def process(self) -> Iterator[Packet]:
        for branch in self.branches:
            if branch.value is not None:
                yield self.merged(branch.value)
