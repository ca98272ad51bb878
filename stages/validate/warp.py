"""validate:<model>:warp_<W>x<H>"""

from modelkiln_runtime.check.warp_check import check_warp
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.run.unit import Unit
from stages.protocol.request import Request
from stages.validate.checks import UnitChecks


def run(request: Request, bundled: Unit | None = None) -> None:
    checks = UnitChecks(request, bundled)
    checks.check_replay()
    layout = nv12_layout(*request.params["camera"])
    check_warp(lambda inputs: checks.run(inputs)["warped"], checks.signature, layout, request.params["model_size"])
    checks.passed.append("reference")
    checks.finish()
