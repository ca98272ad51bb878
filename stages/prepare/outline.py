"""Leaves the trained weights out of a normalised graph. All models of one architecture then give the same file."""

import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import GraphProto, TensorProto

from stages.onnx_io.shape_analysis import READS_ONLY_A_SHAPE, shaping_values, varying_values
from stages.prepare.editing import Array, array_of
from stages.prepare.operators import PRODUCTS, VIEWS
from stages.protocol.twin import DIGEST, OBSTACLE

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_BYTES = (TensorProto.INT8, TensorProto.UINT8)
_MOVES = VIEWS | {"Cast", "Concat", "Contiguous", "Expand", "Tile"}
_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Neg", "Sub", "Sum"})
# The constants that these read were trained, as are those of a normalisation. Any other operator's are settings.
_TAKE_WEIGHTS = {
    *(*_MOVES, *_ARITHMETIC, *PRODUCTS, "Attention", "BiasGelu", "Conv", "ConvTranspose", "Einsum", "FastGelu", "GRU"),
    *("Gather", "GatherND", "LSTM", "Pad", "PRelu", "Resize", "RNN", "Sqrt"),
}
_NARROW_DOMAIN = ("GridSample", "Log", "Reciprocal", "Sqrt")
_MASKED = -1e4  # an attention mask adds this, or less


def outline(model: onnx.ModelProto, folder: Path, digest: str | None) -> onnx.ModelProto:
    """`digest` is that of the model's prepared graph, which a twin must have too."""
    graph = model.graph
    if obstacle := _obstacle(graph, digest):
        return onnx.ModelProto(metadata_props=[onnx.StringStringEntryProto(key=OBSTACLE, value=obstacle)])
    settings, combined = _uses(graph)
    tensors, constants = {tensor.name: tensor for tensor in graph.initializer}, []
    ports = [value.name for value in (*graph.input, *graph.output)]
    numbers = (name for number in itertools.count() if (name := f"value_{number}") not in ports)
    names = defaultdict(lambda: next(numbers), {name: name for name in ("", *ports)})  # exporters name values anew
    for name in filter(tensors.__contains__, dict.fromkeys([*(x for node in graph.node for x in node.input), *ports])):
        tensor = tensors[name]
        is_weight = tensor.data_type in _FLOATS and tensor.dims and all(tensor.dims) and name not in settings
        constants.append(bare := TensorProto(name=names[name], dims=tensor.dims, data_type=tensor.data_type))
        if not is_weight or name in combined:
            values = array_of(ir.serde.deserialize_tensor(tensor, folder))
            if not is_weight or _is_mask(values):
                bare.raw_data = values.tobytes()
    nodes = [
        onnx.NodeProto(
            op_type=node.op_type,
            domain=node.domain,
            attribute=node.attribute,
            input=[names[name] for name in node.input],
            output=[names[name] for name in node.output],
        )
        for node in graph.node
    ]
    inputs, outputs, inner = (
        [onnx.ValueInfoProto(name=names[value.name], type=value.type) for value in values if value.name in names]
        for values in (graph.input, graph.output, graph.value_info)
    )
    return onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        graph=GraphProto(
            name="twin", node=nodes, input=inputs, output=outputs, value_info=inner, initializer=constants
        ),
        metadata_props=[onnx.StringStringEntryProto(key=DIGEST, value=digest)],
    )


def _obstacle(graph: GraphProto, digest: str | None) -> str | None:
    if not digest:
        return "its graph has subgraphs or unusual number types"
    if any(tensor.data_type in _BYTES and len(tensor.dims) > 1 for tensor in graph.initializer):
        return "its weights are quantised"
    return None


def _uses(graph: GraphProto) -> tuple[set[str], set[str]]:
    """Returns the constants that must keep their values, and those that arithmetic reads, which may be masks."""
    varying = varying_values(graph)
    settings, combined = {*shaping_values(graph), *(value.name for value in graph.output)}, set[str]()
    narrow = set[str]()  # values that must stay within some bounds, such as a variance or an index
    for node in reversed(graph.node):
        operator, is_constant = node.op_type, varying.isdisjoint(node.output)
        if operator in READS_ONLY_A_SHAPE:
            continue
        rounds = operator == "Cast" and any(item.name == "to" and item.i not in _FLOATS for item in node.attribute)
        is_narrow = operator in _MOVES | _ARITHMETIC | {"Clip", "Floor", "Round"} and narrow.intersection(node.output)
        if rounds or is_narrow or (operator in _NARROW_DOMAIN and not is_constant):
            narrow.update(node.input)
            settings.update(node.input)
        takes_weights = operator in _TAKE_WEIGHTS or operator.endswith("Normalization")
        if not takes_weights or (is_constant and settings.intersection(node.output)):
            settings.update(node.input)
        if operator in _ARITHMETIC or (is_constant and combined.intersection(node.output)):
            combined.update(node.input)
    return settings, combined


def _is_mask(values: Array) -> bool:
    values = values.astype(np.float32)
    return bool(values.min() <= _MASKED or (np.isin(values, (0, 1)).all() and values.min() < values.max()))
