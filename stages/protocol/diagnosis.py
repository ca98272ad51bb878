"""The search for the node behind a failure: the parameters of its two stages, and the bisection that they serve."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from modelkiln_runtime.format.interface import Interface
from stages.protocol.compile import NetworkFiles
from stages.protocol.params import File, Out, Params, Record, Uses


@dataclass(frozen=True)
class Node:
    description: str
    reads: tuple[str, ...]
    can_be_tried: bool  # its result is still a value of the prepared graph


@dataclass(frozen=True)
class Survey:
    nodes: dict[str, Node]  # the source graph's nodes, by each of their results, in topological order
    wrongly_prepared: str | None  # the first value that the prepared graph gets wrong in onnxruntime itself


@dataclass(frozen=True)
class Failure:
    """A component's failed parity check, with the samples that it failed on."""

    expected: File
    cause: str


@dataclass(frozen=True)
class SurveyGraph(Params):
    stage, uses, cached, memory = "diagnosis.survey", Uses.LIBRARIES, False, 4

    source: File
    prepared: NetworkFiles
    failure: Failure | None  # None after a compile failed
    survey: Out[Record[Survey]]


@dataclass(frozen=True)
class CutGraph(Params):
    """Makes a component of the part of a graph that ends in one value, ready to be compiled and validated."""

    stage, uses, cached, memory = "diagnosis.cut", Uses.LIBRARIES, False, 4

    source: File
    whole: NetworkFiles
    whole_interface: Record[Interface]
    failure: Failure | None
    value: str
    network: Out[NetworkFiles]
    interface: Out[Record[Interface]]
    expected: Out[File | None]


def first_wrong(nodes: Mapping[str, Node], is_wrong: Callable[[str], bool | None]) -> str | None:
    """Finds a wrong value whose inputs are all right. `is_wrong` returns None if it cannot tell.

    Like `git bisect`, it tries the value that half of the suspects lead to, and trusts all that leads to a right one.
    """
    bits = {value: 1 << number for number, value in enumerate(nodes)}
    lineage: dict[str, int] = {}
    for value, node in nodes.items():
        lineage[value] = bits[value]
        for name in node.reads:
            lineage[value] |= lineage.get(name, 0)
    found, suspects = None, sum(bits[value] for value, node in nodes.items() if node.can_be_tried)
    while suspects:
        counts = {value: (lineage[value] & suspects).bit_count() for value in nodes if bits[value] & suspects}
        _, value = min((abs(2 * count - len(counts)), value) for value, count in counts.items())
        if verdict := is_wrong(value):
            found, suspects = value, suspects & lineage[value]
        suspects &= ~(lineage[value] if verdict is False else bits[value])
    return found
