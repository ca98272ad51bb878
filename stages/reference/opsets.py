"""onnx writes a new opset some time before onnxruntime takes it."""

import functools

import onnx
import onnxruntime

from modelkiln_runtime.errors import KilnError
from stages.onnx_io import onnx_graph

_SURE_OPSET, _SURE_IR_VERSION = 21, 10  # of the oldest onnxruntime that modelkiln allows


def loadable(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same model, or else its equal in the newest opset that onnxruntime takes."""
    model.ir_version = min(model.ir_version, _SURE_IR_VERSION)  # later ones only add types
    own = onnx_graph.opset(model)
    newest = next(version for version in range(min(own, onnx.defs.onnx_opset_version()), 0, -1) if _takes(version))
    if own > onnx.defs.onnx_opset_version():
        raise KilnError(f"the file has opset {own}, which is newer than onnx knows: export it at opset {newest}")
    if own == newest:
        return model
    operators = {node.op_type for node in onnx_graph.nodes(model.graph) if not node.domain}
    if any(onnx.defs.has(each, own) and onnx.defs.get_schema(each, own).since_version > newest for each in operators):
        return onnx_graph.converted(model, newest)
    next(each for each in model.opset_import if not each.domain).version = newest
    return model


@functools.cache
def _takes(opset: int) -> bool:
    if opset <= _SURE_OPSET:
        return True
    header = f'<ir_version: {_SURE_IR_VERSION}, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(header + "g (float x) => (float y) { y = Neg(x) }")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception:  # its errors share no base class
        return False
    return True
