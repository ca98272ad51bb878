"""What a validation leaves for the release."""

from dataclasses import dataclass, field

from modelkiln_runtime.format.manifest import Checks
from modelkiln_runtime.format.signature import Signature
from stages.protocol.excerpt import Excerpt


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
