"""`modelkiln verify --tune`, in a process that has the target's tinygrad."""

from modelkiln_runtime.verify import write_tuned_copy
from stages.protocol.messages import Context
from stages.protocol.tools import CopyTuned


def run(params: CopyTuned, context: Context) -> int:
    return write_tuned_copy(params.release.path, params.copy.path)
