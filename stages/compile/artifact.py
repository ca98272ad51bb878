"""What a compile leaves beside its pickle, and how later stages load the two."""

from dataclasses import dataclass
from pathlib import Path

from modelkiln_runtime.format import containers, records
from modelkiln_runtime.format.signature import Signature
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run.unit import Unit
from stages.protocol.request import Request


@dataclass(frozen=True)
class Capture:
    signature: Signature
    container: str
    digest: str  # of the compile-time output, on the selftest's inputs


def load_unit(artifact: Path, record: Path, tools: Toolchain) -> tuple[Unit, Capture]:
    capture = records.read(Capture, record)
    with artifact.open("rb") as file:
        return Unit(containers.load(file, capture.container), capture.signature, tools), capture


def capture_of(request: Request, unit: str) -> Capture:
    return records.read(Capture, request.inputs[f"capture:{unit}"])


def unit_of(request: Request, unit: str) -> Unit:
    """For a request that is given several units."""
    return load_unit(request.inputs[f"artifact:{unit}"], request.inputs[f"capture:{unit}"], request.tools)[0]
