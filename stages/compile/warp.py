"""compile:<model>:warp_<W>x<H>"""

from modelkiln_runtime.signature import warp_signature
from stages import warp
from stages.compile.capture import compile_unit
from stages.request import Request


def run(request: Request) -> None:
    kind, camera, model_size = (request.params[name] for name in ("kind", "camera", "model_size"))
    make = warp.monitoring_warp if kind == "monitoring_warp" else warp.driving_warp
    signature = warp_signature(kind, camera, model_size)
    compile_unit(request, signature, lambda: make(tuple(camera), tuple(model_size), request.tools.warp_device))
