"""validate:<model>:step"""

from modelkiln_runtime.format import records
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.run.unit import Unit
from stages.protocol.request import Request
from stages.reference.network import Reference
from stages.validate.checks import UnitChecks
from stages.validate.history import HistoryCheck
from stages.validate.parity import Tolerance


def run(request: Request, bundled: Unit | None = None) -> None:
    checks = UnitChecks(request, bundled)
    wiring = records.read(Wiring, request.inputs["wiring"])
    checks.check_replay()
    references = {name: Reference(folder) for name, folder in request.inputs_named("onnx").items()}
    own = request.params["tolerance"]
    tolerances = {name: Tolerance.of(interface, request.tools, own) for name, interface in wiring.interfaces.items()}
    history = HistoryCheck(checks, wiring, references, tolerances)
    history.from_rest()
    history.with_a_loud_past()
    checks.passed += ["parity", "history"]
    checks.finish()
