"""Runs a twin on the device that verifies a release, which may have faults that the builder's device lacks."""

from modelkiln_runtime.check.device_check import check_cases
from modelkiln_runtime.check.expected import read
from modelkiln_runtime.check.watched import Watched
from modelkiln_runtime.errors import KilnError, first_line
from modelkiln_runtime.format import containers
from modelkiln_runtime.run import compatibility
from modelkiln_runtime.run.unit import Unit
from stages.protocol.messages import Context
from stages.protocol.twin import TwinUnitFiles, VerifyTwin


def run(params: VerifyTwin, context: Context) -> bool:
    files = TwinUnitFiles(params.unit.path)
    tools, capture = files.toolchain.read(), files.compiled.capture.read()
    if compatibility.tinygrad_problem(tools) or compatibility.choice_problem(tools) or compatibility.why_absent(tools):
        return False
    try:
        with files.compiled.artifact.path.open("rb") as pickled, files.cases.path.open("rb") as cases:
            unit = Unit(containers.load(pickled, capture.container, tools.device), capture.signature, tools)
            check_cases(Watched(unit, files.wiring.read()), {}, read(cases)[0])
    except Exception as error:  # drivers raise anything
        raise KilnError(str(error) if isinstance(error, KilnError) else first_line(error)) from error
    return True
