"""selftest:<model>:<unit>: the sha256 of a unit's output on fixed inputs, taken as the runtime will take it."""

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import records
from stages.backend.device import open_toolchain
from stages.compile.artifact import load_unit
from stages.protocol.request import Request


def run(request: Request) -> None:
    open_toolchain(request)
    unit, capture = load_unit(request.inputs["artifact"], request.inputs["capture"], request.tools)
    if (digest := unit.selftest()) != capture.digest:
        raise KilnError("its output differs from one process to the next, so no digest could vouch for it on a device")
    records.write(request.outputs["selftest"], {"artifact": request.digests["artifact"], "digest": digest})
