"""Checks a node against the function that the target's tinygrad has for its operator."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from stages.onnx_io.onnx_graph import TINYGRAD_DOMAIN
from stages.prepare.nodes import attribute, drop_attributes, operator_of
from stages.prepare.normalize.loops import MOST_STEPS
from stages.toolchain import operators

_NAMESAKES = ("com.microsoft.RotaryEmbedding",)  # tinygrad would take it for ONNX's own, whose inputs differ
# Rules restate the other forms of these operators.
_UNRESTATED = {
    **dict.fromkeys(("Loop", "Scan"), f"loops without a fixed count of at most {MOST_STEPS}"),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), f"recurrent layers with over {MOST_STEPS} steps or unusual activations"),
    "RoiAlign": "a RoiAlign that takes maxima or has no sampling_ratio",
}
_GIVEN_BY_THE_RUNNER = {"If": {"intermediate_tensors": None}}


def fit(node: ir.Node, schema: onnx.defs.OpSchema | None, opset: int) -> str | None:
    """Spells out the defaults that differ from tinygrad's, and drops default attributes that it does not know.

    Says what tinygrad lacks, if it still cannot take the node.
    """
    operator = operator_of(node)
    if operator == f"{TINYGRAD_DOMAIN}.Contiguous":
        return None
    if operator in _NAMESAKES or not (signature := operators.signature(node.op_type, node.domain, opset)):
        return _UNRESTATED.get(operator, f"the operator {operator}")
    parameters, given = signature.parameters, node.attributes
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name, declared in schema.attributes.items() if schema else ():
        if not (default := declared.default_value).name:
            continue
        if name in parameters and name not in given and not _is_same(parameters[name].default, default):
            given[name] = ir.serde.deserialize_attribute(default)
        elif name in given and name not in parameters and _is_same(attribute(node, name), default):
            drop_attributes(node, name)
    if unknown := [name for name in given if name not in parameters and not takes_any]:
        return f"the attribute {unknown[0]} of {operator}"
    try:
        signature.bind(*node.inputs, **dict.fromkeys(given), **_GIVEN_BY_THE_RUNNER.get(operator, {}))
    except TypeError:
        return f"a {operator} with {len(node.inputs)} inputs"
    return None


def _is_same(value: object, default: onnx.AttributeProto) -> bool:
    if default.type == default.FLOAT and isinstance(value, float):
        return bool(np.float32(value) == default.f)
    return bool((value.encode() if isinstance(value, str) else value) == helper.get_attribute_value(default))
