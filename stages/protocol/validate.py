"""What a validation is given, and what it leaves for the release."""

import array
import base64
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from modelkiln_runtime.format.manifest import Checks
from modelkiln_runtime.format.signature import Signature

if TYPE_CHECKING:
    from modelkiln_runtime.run.samples import Array

_MOST_VALUES = 8192  # more than any driving model's output has


@dataclass(frozen=True)
class Excerpt:
    """Every `stride`-th value of the flat output. The pipeline reads it without NumPy."""

    stride: int
    typecode: str  # of the `array` module
    data: str  # base64

    @classmethod
    def of(cls, output: "Array") -> Self:
        stride = max(1, -(-output.size // _MOST_VALUES))
        typecode = {"uint8": "B", "float32": "f"}.get(output.dtype.name, "d")
        return cls(stride, typecode, base64.b64encode(output.reshape(-1)[::stride].astype(typecode).tobytes()).decode())

    def values(self, span: slice) -> list[float]:
        """Those that lie in a slice of the whole output."""
        first, last = (None if bound is None else -(-bound // self.stride) for bound in (span.start, span.stop))
        return list(map(float, array.array(self.typecode, base64.b64decode(self.data))[first:last]))


@dataclass(frozen=True)
class Report:
    """The same for equal builds. What varies between them is in Measurements."""

    inputs: dict[str, str]  # the sha256 of each file that was validated, or validated against
    signature: Signature
    container: str
    checks: Checks
    kernels: int | None
    gflop: float


@dataclass(frozen=True)
class SliceError:
    error: float  # the largest absolute difference
    share: float  # the largest share of its tolerance that any value used


@dataclass(frozen=True)
class Measurements:
    size: int
    step_ms: float | None
    host: str
    errors: dict[str, SliceError]
    outputs: dict[str, Excerpt] = field(default_factory=dict)  # on the selftest's inputs, for `diff`
