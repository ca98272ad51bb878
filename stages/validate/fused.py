"""validate:<model>:step"""

from modelkiln_runtime.format import records
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.run.unit import Unit
from stages.protocol.request import Request
from stages.reference.network import Reference
from stages.validate.checks import Trial
from stages.validate.history import Drive
from stages.validate.parity import Tolerance


def run(request: Request, bundled: Unit | None = None) -> None:
    trial = Trial(request, bundled)
    wiring = records.read(Wiring, request.inputs["wiring"])
    trial.check_replay()
    references = {name: Reference(folder) for name, folder in request.inputs_named("onnx").items()}
    own = request.params["tolerance"]
    tolerances = {name: Tolerance.of(interface, request.tools, own) for name, interface in wiring.interfaces.items()}
    drive = Drive(trial, wiring, references, tolerances)
    drive.from_rest()
    drive.with_a_loud_past()
    trial.passed += ["parity", "history"]
    trial.finish()
