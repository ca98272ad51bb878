"""What one ONNX file takes and gives."""

import itertools
import math
import string
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from ..errors import KilnError

MAX_ELEMENTS = 1 << 28  # the limit for one input or output
Bounds = tuple[int | None, int | None]


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: str  # NumPy's name

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """NumPy's name ends with the number of bits, but for `bool`."""
        return self.size * int(self.dtype.lstrip(string.ascii_lowercase) or 8) // 8


@dataclass(frozen=True)
class Interface:
    inputs: dict[str, TensorSpec]  # in the file's order, as are the outputs
    outputs: dict[str, TensorSpec]
    slices: dict[str, Bounds] = field(default_factory=dict)  # they divide the main output; bounds are the file's
    checkpoint: str | None = None
    synthetic: bool = False
    half: bool = False  # it holds or computes float16 values

    @property
    def main_output(self) -> str:
        return "outputs" if "outputs" in self.outputs else next(iter(self.outputs))

    @property
    def width(self) -> int:
        return self.outputs[self.main_output].size

    @property
    def states(self) -> dict[str, str]:
        return states_among(self.inputs, self.outputs)

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: spec.shape for name, spec in self.inputs.items()}

    @property
    def output_slices(self) -> dict[str, slice]:
        return {name: slice(*bounds) for name, bounds in self.slices.items()}

    @property
    def metadata(self) -> dict[str, object]:
        """What `<component>_metadata.pkl` holds."""
        return {
            "model_checkpoint": self.checkpoint,
            "output_slices": self.output_slices,
            "input_shapes": self.input_shapes,
            "output_shapes": {name: spec.shape for name, spec in self.outputs.items()},
        }

    def spans(self) -> dict[str, slice]:
        """The slices with plain bounds. `pad` is left out: some files give it the whole vector."""
        return {
            name: slice(*part.indices(self.width)[:2]) for name, part in self.output_slices.items() if name != "pad"
        }


def states_among(inputs: Iterable[str], outputs: Container[str]) -> dict[str, str]:
    """The inputs that carry a state, and for each the output that replaces it after a frame."""
    return {name: successor for name in inputs if (successor := f"next_{name}") in outputs}


def check_slices(interface: Interface) -> None:
    width = interface.width
    for name, (start, stop) in interface.slices.items():
        if any(abs(bound or 0) > width for bound in (start, stop)):
            raise KilnError(f"the slice {name} ({start}:{stop}) reaches past the output, which has {width} values")
    spans = sorted(interface.spans().items(), key=lambda entry: entry[1].start)
    for name, span in spans:
        if span.start >= span.stop:
            raise KilnError(f"the slice {name} ({span.start}:{span.stop}) is empty")
    for (name, span), (next_name, next_span) in itertools.pairwise(spans):
        if next_span.start < span.stop:
            raise KilnError(f"the slices {name} and {next_name} overlap from {next_span.start}")
