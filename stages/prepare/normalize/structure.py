"""Flattens what holds other nodes or tensors: branches, sequences, and operators that ONNX defines by a function."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
import onnx
import onnx_ir as ir

from stages.prepare.nodes import Input, attribute, attributes_of, drop_attributes, inputs_of, set_attribute, set_input
from stages.prepare.normalize.number_types import admit
from stages.prepare.values import Unknown
from stages.prepare.writer import Results, Writer

_ITEMS = "items"  # the key in a sequence's `meta` for its tensors, since tinygrad has no sequences
_SUMMED_PRODUCT = "SummedProduct"  # an operator of our own, which its rule replaces at once


def hoist_constants(write: Writer, body: ir.Graph) -> None:
    """Moves a body's weights out of it, so that all copies of it share them."""
    literals = [node for node in body if node.op_type == "Constant" and "value" in node.attributes]
    tensors = {value: value.const_value for value in body.initializers.values()}
    for value, tensor in (tensors | {node.outputs[0]: attribute(node, "value") for node in literals}).items():
        if not value.is_graph_output():
            value.replace_all_uses_with(cast(ir.Value, admit(write, write.operand(tensor))))


def _splice(write: Writer, graph: ir.Graph, arguments: Sequence[Input] = ()) -> list[Input]:
    """Moves all of a graph into the one that is being written, and returns its results."""
    outputs, moved = list(graph.outputs), dict(zip(graph.inputs, arguments, strict=False))
    graph.outputs.clear()
    moved |= {value: admit(write, write.operand(value.const_value)) for value in graph.initializers.values()}
    for value, new in moved.items():
        for reader, index in value.uses():
            set_input(reader, index, new)
    graph.remove(nodes := list(graph))
    for node in nodes:
        for value in node.outputs:
            value.name, value.type, value.shape = value.name and write.name(), None, None
        moved.update(zip(node.outputs, write.visit(node), strict=False))
    return [moved.get(value, value) for value in outputs]


def inline(write: Writer, body: ir.Graph, *arguments: Input) -> list[Input]:
    return _splice(write, body.clone(allow_outer_scope_values=True), arguments)


def branch(write: Writer, node: ir.Node) -> Results:
    """Exporters branch on shapes, which are known here. On any other condition, both branches are computed."""
    condition, branches = node.inputs[0], (attribute(node, "then_branch"), attribute(node, "else_branch"))
    with suppress(Unknown):
        return inline(write, branches[not write.value(condition).item()])
    pairs = list(zip(*(inline(write, each) for each in branches), strict=True))
    if any(write.shape(first) != write.shape(second) for first, second in pairs):
        return None
    return [write("Where", write.reshape(condition, []), *pair) for pair in pairs]


def expand(write: Writer, node: ir.Node, product: str = "MatMul") -> Results:
    """Replaces a node with those by which ONNX defines its operator, if it does. Each MatMul becomes a `product`."""
    schema: Any = write.schema(node)  # onnx's stubs lack what is used here
    if not schema:
        return None
    if versions := [each for each in schema.context_dependent_function_opset_versions if each <= write.opset]:
        types = [write.type(value).SerializeToString() for value in node.inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                max(versions), ir.serde.serialize_node(node).SerializeToString(), types
            )
        except ValueError:
            return None
    elif versions := [each for each in schema.function_opset_versions if each <= write.opset]:
        body = schema.get_function_with_opset_version(max(versions))
    else:
        return None
    if not (proto := onnx.FunctionProto.FromString(body)).node:
        return None
    # The body leaves out the optional results that the node does not ask for, but still lists them.
    listed, made = proto.output[: len(node.outputs)], {name for each in proto.node for name in each.output}
    proto.output[:] = [name for name in listed if name in made]
    function = ir.serde.deserialize_function(proto)
    defaults = (each.default_value for each in schema.attributes.values() if each.default_value.name)
    settings = {each.name: ir.serde.deserialize_attribute(each) for each in defaults} | attributes_of(node)
    for inner in function.all_nodes():
        inner.version, inner.op_type = write.opset, product if inner.op_type == "MatMul" else inner.op_type
        for name, each in list(inner.attributes.items()):
            if each.ref_attr_name in settings:
                set_attribute(inner, name, ir.Attr(name, each.type, settings[each.ref_attr_name].value))
            elif each.is_ref():
                drop_attributes(inner, name)
    arguments = inputs_of(node, len(function.inputs))
    results = dict(zip(proto.output, _splice(write, function.graph, arguments), strict=True))
    return [results.get(name) for name in listed]


def expand_gemm(write: Writer, node: ir.Node) -> Results:
    """Since opset 29, its first operand need not be a matrix."""
    return expand(write, node) if write.opset >= 29 and write.rank(node.inputs[0]) != 2 else None


def expand_linear_attention(write: Writer, node: ir.Node) -> Results:
    """ONNX defines its state as float32, and textures would round that to float16 at every step."""
    return expand(write, node, _SUMMED_PRODUCT)


def fold(write: Writer, node: ir.Node) -> Results:
    """Replaces a node with constants, if it reads nothing else."""
    return [write.operand(result) for result in write.results(node)]


def _items(sequence: Input) -> list[Input]:
    if not sequence or _ITEMS not in sequence.meta:
        raise Unknown
    return list(sequence.meta[_ITEMS])


def note_sequence(write: Writer, node: ir.Node) -> Results:
    """The node stays, and is dropped at the end if only the two rules below read it."""
    if node.op_type == "SplitToSequence":
        items = _parts(write, node)
    elif node.op_type == "Identity":
        items = _items(*inputs_of(node, 1))
    elif node.op_type == "SequenceInsert":
        sequence, item, place = inputs_of(node, 3)
        items = _items(sequence)
        items.insert(write.value(place).item() if place else len(items), item)
    else:
        items = list(node.inputs)
    node.outputs[0].meta[_ITEMS] = items
    return None


def _parts(write: Writer, node: ir.Node) -> list[Input]:
    (value, given), axis = inputs_of(node, 2), attribute(node, "axis", 0)
    side, lengths = write.shape(value)[axis], write.value(given) if given else np.array(1)
    ends = [0, *np.cumsum(lengths).tolist()] if lengths.ndim else [*range(0, side, lengths.item()), side]
    parts: list[Input] = [write.cut(value, axis, *span) for span in itertools.pairwise(ends)]
    return parts if given or attribute(node, "keepdims", 1) else [write("Squeeze", part, [axis]) for part in parts]


def item_at(write: Writer, node: ir.Node) -> Results:
    return _items(node.inputs[0])[int(write.value(node.inputs[1]).item())]


def join(write: Writer, node: ir.Node) -> Results:
    items, axis = _items(node.inputs[0]), attribute(node, "axis")
    if attribute(node, "new_axis"):
        items = [write("Unsqueeze", item, [axis]) for item in items]
    return write("Concat", *items, axis=axis)


RULES = {
    "Gemm": expand_gemm,
    "If": branch,
    "LinearAttention": expand_linear_attention,
    _SUMMED_PRODUCT: lambda write, node: write.summed_product(*node.inputs),
    "NonZero": fold,  # old exporters count with it
    **dict.fromkeys(("SequenceConstruct", "SequenceEmpty", "SequenceInsert", "SplitToSequence"), note_sequence),
    "Identity": note_sequence,
    "SequenceAt": item_at,
    "ConcatFromSequence": join,
    # tinygrad pairs grouped heads wrongly, and cuts a rotary table short.
    **dict.fromkeys(("Attention", "RotaryEmbedding"), expand),
}
