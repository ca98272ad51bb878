"""validate:<model>:warp_<W>x<H>"""

from modelkiln_runtime.check.warp_check import check_warp
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.run.unit import Unit
from stages.protocol.request import Request
from stages.validate.checks import Trial


def run(request: Request, bundled: Unit | None = None) -> None:
    trial = Trial(request, bundled)
    trial.check_replay()
    layout = nv12_layout(*request.params["camera"])
    check_warp(lambda inputs: trial.run(inputs)["warped"], trial.signature, layout, request.params["model_size"])
    trial.passed.append("reference")
    trial.finish()
