"""`modelkiln verify` of one release, in a process that has the target's tinygrad."""

from pathlib import Path

from modelkiln_runtime.verify import Verdict, verify
from stages.protocol.messages import Context
from stages.protocol.tools import Verify


def run(params: Verify, context: Context) -> Verdict:
    return verify(Path(params.release))
