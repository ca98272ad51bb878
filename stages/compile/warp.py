"""compile:<model>:warp_<W>x<H>"""

from collections.abc import Callable
from typing import Any

from modelkiln_runtime.format.signature import warp_signature
from stages.backend.tested import is_tested
from stages.compile import warping
from stages.compile.capture import Recipe, compile_unit
from stages.protocol.request import Request


def warp_function(request: Request, kind: str, camera: list[int], model_size: list[int]) -> Callable[..., Any]:
    make = warping.monitoring_warp if kind == "monitoring_warp" else warping.driving_warp
    optimize = bool(request.params.get("optimize")) and is_tested()
    return make((camera[0], camera[1]), (model_size[0], model_size[1]), request.tools.warp_device, optimize)


def run(request: Request) -> None:
    which = [request.params[name] for name in ("kind", "camera", "model_size")]
    compile_unit(request, Recipe(warp_signature(*which), lambda _: warp_function(request, *which)))
