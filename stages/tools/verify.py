"""`modelkiln verify` of one release, in a process that has the target's tinygrad."""

import shutil

from modelkiln_runtime.format.manifest import MEASUREMENTS
from modelkiln_runtime.verify import Verdict, verify
from stages.protocol.messages import Context
from stages.protocol.tools import Verify


def run(params: Verify, context: Context) -> Verdict:
    verdict = verify(params.release.path, params.outlasts)
    if params.measurements and (measured := params.release.path / MEASUREMENTS).exists():
        shutil.copyfile(measured, params.measurements.path)
    return verdict
