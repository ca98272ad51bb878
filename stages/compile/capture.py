"""The recipe that every unit shares."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from tinygrad import TinyJit

from modelkiln_runtime import containers, records, samples
from modelkiln_runtime.signature import Signature
from modelkiln_runtime.unit import Unit
from stages.capture_record import Capture
from stages.device import open_toolchain
from stages.internals import basics
from stages.internals.kernel_options import kernel_options
from stages.request import Request


def compile_unit(request: Request, signature: Signature, build: Callable[[], Callable[..., Any]]) -> None:
    """`build` makes the function to capture. It is called once the device is open, and no tensor is made before."""
    open_toolchain(request)
    params = {name: value for name, value in request.params.items() if name != "tuning"}  # it has others' entries too
    content = json.dumps([request.digests, params, request.toolchain], sort_keys=True)
    basics.number_buffers_from(hashlib.sha256(content.encode()).hexdigest())
    other = samples.sample(signature, 1)
    with kernel_options(request):
        unit = Unit(TinyJit(build(), prune=True), signature, request.tools)
        unit.run(other)  # a JIT's first call is not captured
        digest = unit.selftest()
    unit.run(other)  # so that a replay which computes nothing does not find the selftest's answer in the file
    container = request.params["container"]
    with request.outputs["artifact"].open("wb") as file:
        containers.dump(unit.jit, file, container)
    records.write(request.outputs["capture"], Capture(signature, container, digest))
