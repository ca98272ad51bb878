"""`modelkiln verify` of one release, in a process that has the target's tinygrad."""

from modelkiln_runtime.format import records
from modelkiln_runtime.verify import verify
from stages.protocol.request import Request


def run(request: Request) -> None:
    records.write(request.outputs["found"], verify(request.inputs["release"]))
