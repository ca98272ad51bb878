"""selftest:<model>:<unit>: the sha256 of a unit's output on fixed inputs, taken as the runtime will take it."""

from modelkiln_runtime.errors import KilnError
from stages.compile.artifact import load_unit, open_device_for
from stages.protocol.messages import Context
from stages.protocol.release import RunSelftest, SelftestResult
from stages.toolchain.device import expect_no_timing


def run(params: RunSelftest, context: Context) -> None:
    expect_no_timing()
    open_device_for(context, [params.unit])
    if (digest := load_unit(params.unit, context.tools).selftest()) != params.unit.capture.read().digest:
        raise KilnError("its output differs from one process to the next, so no digest could vouch for it on a device")
    params.result.write(SelftestResult(params.unit.artifact.sha256, digest))
