"""prepare:<model>:<component>: prepares a graph, and checks that the rewrites kept what it computes."""

import onnx

from modelkiln_runtime.run import samples
from stages.prepare import stage as prepare
from stages.protocol.compile import WHOLE, Prepare
from stages.protocol.messages import Context
from stages.reference.opened import Opened, check, check_normalized


def run(params: Prepare, context: Context) -> None:
    prepare.run(params, context)
    files, inputs = (params.normalized.path, params.parts.path / WHOLE), samples.sample(params.signature.read())
    normalized, prepared = (onnx.load_model_from_string(each.read_bytes()) for each in files)
    check_normalized(normalized, params.source.path, inputs)
    check(Opened(normalized, params.source.path), Opened(prepared, (params.prepared or params.source).path), inputs)
