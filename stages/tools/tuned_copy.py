"""`modelkiln verify --tune`, in a process that has the target's tinygrad."""

from modelkiln_runtime.check import tuned_copy
from modelkiln_runtime.format import records
from stages.protocol.request import Request


def run(request: Request) -> None:
    records.write(request.outputs["found"], tuned_copy.write(request.inputs["release"], request.inputs["copy"]))
