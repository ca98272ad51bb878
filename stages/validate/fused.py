"""validate:<model>:step"""

from modelkiln_runtime.run.unit import Unit
from stages.protocol.messages import Context
from stages.protocol.validate import FusedValidation, Validate
from stages.reference.network import Reference
from stages.validate.checks import Passed, UnitChecks
from stages.validate.history import HistoryCheck
from stages.validate.parity import Tolerance


def run(params: Validate[FusedValidation], context: Context) -> None:
    check(params.validation, context).write(params)


def check(validation: FusedValidation, context: Context, bundled: Unit | None = None) -> Passed:
    checks = UnitChecks(validation, context, bundled)
    wiring = validation.wiring.read()
    checks.check_replay()
    references = {name: Reference(folder.path) for name, folder in validation.sources.items()}
    own = validation.tolerance
    tolerances = {name: Tolerance.of(interface, context.tools, own) for name, interface in wiring.interfaces.items()}
    history = HistoryCheck(checks, wiring, references, tolerances)
    history.from_rest()
    history.with_a_loud_past()
    checks.passed += ["parity", "history"]
    return checks.finish()
