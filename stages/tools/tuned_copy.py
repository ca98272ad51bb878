"""`modelkiln verify --tune`, in a process that has the target's tinygrad."""

from modelkiln_runtime.fast import tuned_copy
from stages.protocol.messages import Context
from stages.protocol.tools import CopyTuned


def run(params: CopyTuned, context: Context) -> int:
    return tuned_copy.write(params.release.path, params.copy.path)
