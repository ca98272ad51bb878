"""What `reference:<model>:<unit>` makes, and its file. Reading it takes only NumPy."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln_runtime.check.expected import write_arrays
from modelkiln_runtime.run.samples import Array

# The precisions in which a target may compute: that of the file, or float16 throughout.
DECLARED, HALF = "declared", "half"
Arrays = dict[str, Array]


@dataclass(frozen=True)
class Expected:
    """One sample: its inputs, and the outputs that a unit must give."""

    label: str  # such as "a white frame"
    inputs: Arrays
    outputs: Arrays
    allowed: dict[str, Arrays]  # how far each value may be off, in each precision that can hold this sample
    optional: bool = False  # the model may not be meant for such inputs
    overflows: dict[str, str] = field(default_factory=dict)  # by precision, where an overflow would spoil the outputs
    unmended: dict[str, str] = field(default_factory=dict)  # the same, once sums of squares are kept in float32


@dataclass(frozen=True)
class Response:
    """A change to the first sample that the reference responds to."""

    label: str  # such as "traffic_convention"
    changed: Arrays
    moved: dict[str, list[str]]  # by precision, the outputs that moved by clearly more than it could round away


@dataclass(frozen=True)
class Slip:
    """The outputs that a fused model would give for the last sample, if it read a queue one row off."""

    label: str
    outputs: Arrays


@dataclass(frozen=True)
class Expectations:
    samples: list[Expected]
    responses: list[Response]
    slips: list[Slip]
    selftest: list[Expected]  # the selftest's sample, if the model can take it; only `diff` uses it
    sources: tuple[str, ...] = ()  # the sha256 of each ONNX file that these were made from


def write(path: Path, expectations: Expectations) -> None:
    """Writes an npz file of numbered arrays, with a JSON index in which each array is replaced by its number."""
    arrays: dict[str, Any] = {}

    def encode(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            return vars(value)
        arrays[name := str(len(arrays))] = value
        return int(name)

    index = json.dumps(expectations, default=encode)
    write_arrays(path, {"index": np.frombuffer(index.encode(), np.uint8), **arrays})


def read(path: Path) -> Expectations:
    with np.load(path, allow_pickle=False) as arrays:

        def decode(pairs: Mapping[str, Any]) -> dict[str, Any]:
            return {key: arrays[str(value)] if type(value) is int else value for key, value in pairs.items()}

        index = json.loads(arrays["index"].tobytes(), object_hook=decode)
    return Expectations(
        samples=[Expected(**each) for each in index["samples"]],
        responses=[Response(**each) for each in index["responses"]],
        slips=[Slip(**each) for each in index["slips"]],
        selftest=[Expected(**each) for each in index["selftest"]],
        sources=tuple(index["sources"]),
    )
