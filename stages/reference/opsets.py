"""Moves a model to an opset that onnxruntime takes, since onnx releases opsets before onnxruntime supports them."""

import functools
from collections.abc import Iterator

import onnx
import onnxruntime

from modelkiln_runtime.errors import KilnError
from stages.onnx_io import onnx_graph

SURE_OPSET, _SURE_IR_VERSION = 21, 10  # the oldest onnxruntime that modelkiln allows takes these


def equals(model: onnx.ModelProto) -> Iterator[onnx.ModelProto]:
    """The model in the newest opset that onnxruntime takes, and then in each older one that changes an operator."""
    model.ir_version = min(model.ir_version, _SURE_IR_VERSION)  # later ones only add types
    own, known = onnx_graph.opset(model), onnx.defs.onnx_opset_version()
    version = newest_taken(model)
    if own > known:
        raise KilnError(f"the file has opset {own}, which is newer than onnx knows: export it at opset {version}")
    if own == 7:  # opset 8 only lets more operators broadcast, which the noisy runs need
        next(each for each in model.opset_import if not each.domain).version = 8
    while True:
        if own > version and _last_change(model, own) > version:
            model = onnx_graph.converted(model, version)
        elif own > version:
            next(each for each in model.opset_import if not each.domain).version = version
        yield model
        own, version = version, _last_change(model, version) - 1
        if version < SURE_OPSET:
            return


def newest_taken(model: onnx.ModelProto) -> int:
    """The newest opset, up to the model's own, that onnxruntime takes."""
    return next(filter(_takes, range(min(onnx_graph.opset(model), onnx.defs.onnx_opset_version()), 0, -1)))


def _last_change(model: onnx.ModelProto, opset: int) -> int:
    operators = {node.op_type for node in onnx_graph.nodes(model.graph) if not node.domain}
    return max((onnx_graph.since(operator, opset) for operator in operators), default=0)


@functools.cache
def _takes(opset: int) -> bool:
    if opset <= SURE_OPSET:
        return True
    header = f'<ir_version: {_SURE_IR_VERSION}, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(header + "g (float x) => (float y) { y = Neg(x) }")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception:  # onnxruntime's errors share no base class
        return False
    return True
