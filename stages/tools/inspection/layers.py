"""Names the layer of the source file that each weight of a compiled graph belongs to."""

import collections

import onnx
import onnx_ir as ir

from stages.prepare import editing
from stages.protocol.compile import WHOLE
from stages.protocol.inspection import Layer, NameLayers
from stages.protocol.messages import Context
from stages.tools.inspection.weights import fingerprint

_OUR_NAMES = "kiln_"  # a rewrite gives its last value the source's name, and the others such names


def run(params: NameLayers, context: Context) -> None:
    graph = editing.load(
        onnx.load_model_from_string((params.parts.path / WHOLE).read_bytes()), params.weights.path
    ).graph
    found = collections.defaultdict(list)
    for value in graph.initializers.values():
        if (tensor := value.const_value) and tensor.size > 1 and (node := _layer_of(value)):
            found[fingerprint(editing.array_of(tensor))].append(Layer(_name_of(node), tensor.size))
    # Equal weights, such as zeros, tell nothing.
    params.layers.write({str(key): layers[0] for key, layers in found.items() if key and len(set(layers)) == 1})


def _layer_of(weight: ir.Value) -> ir.Node | None:
    """The first node that combines the weight with an input. Those before it only lay the weight out."""
    node = next(iter(weight.consumers()), None)
    return _layer_of(node.outputs[0]) if node and all(map(_is_constant, filter(None, node.inputs))) else node


def _is_constant(value: ir.Value) -> bool:
    waiting, seen = [value], set()
    while waiting:
        if (value := waiting.pop()).is_graph_input():
            return False
        if (node := value.producer()) and node not in seen:
            seen.add(node)
            waiting += filter(None, node.inputs)
    return True


def _name_of(node: ir.Node) -> str:
    if node.name:
        return f"{node.op_type} {node.name}"
    value = node.outputs[0]
    while str(value.name).startswith(_OUR_NAMES) and (reader := next(iter(value.consumers()), None)):
        value = reader.outputs[0]
    return f"{node.op_type} that gives {value.name}"
