"""Flattens what holds other nodes or tensors: branches, sequences, and operators that ONNX defines by a function."""

import copy
import itertools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto

from stages.onnx_io import onnx_graph
from stages.prepare.editing import attribute
from stages.prepare.normalize.number_types import admit
from stages.prepare.normalize.values import Unknown
from stages.prepare.normalize.writer import Results, Writer, inputs_of


def _splice(
    write: Writer, nodes: Iterable[NodeProto], names: dict[str, str], settings: Mapping[str, AttributeProto] | None
) -> None:
    """Adds copies of the nodes. `names` says what their inputs are called out here, and gains their results.

    `settings` are the attributes that a function is called with, and None for a branch.
    """
    for node in map(copy.deepcopy, nodes):
        names.update((name, write.name()) for name in node.output if name)
        for each in (node, *onnx_graph.inner_nodes(node)):
            each.input[:] = [names.get(name, name) for name in each.input]
            for place, item in reversed(list(enumerate(each.attribute))):
                if settings and item.ref_attr_name in settings:
                    name = item.name
                    item.CopyFrom(settings[item.ref_attr_name])
                    item.name = name
                elif item.ref_attr_name:
                    del each.attribute[place]
        node.output[:] = [names.get(name, name) for name in node.output]
        write.visit(node, from_file=settings is None)


def _inline(write: Writer, branch: GraphProto) -> list[str]:
    names = {tensor.name: admit(write, write.initializer(tensor)) for tensor in branch.initializer}
    onnx_graph.sort(branch)
    _splice(write, branch.node, names, None)
    return [names.get(value.name, value.name) for value in branch.output]


def branch(write: Writer, node: NodeProto) -> Results:
    """Exporters branch on shapes, which are known here. On any other condition, both branches are computed."""
    condition, branches = node.input[0], (attribute(node, "then_branch"), attribute(node, "else_branch"))
    with suppress(Unknown):
        return _inline(write, branches[not write.value(condition).item()])
    pairs = list(zip(*(_inline(write, each) for each in branches), strict=True))
    if any(write.shape(first) != write.shape(second) for first, second in pairs):
        return None
    return [write("Where", write.reshape(condition, []), *pair) for pair in pairs]


def expand(write: Writer, node: NodeProto) -> Results:
    """Into the nodes by which ONNX defines it, if it does."""
    schema: Any = write.schema(node)  # onnx's stubs lack what is used here
    if not schema:
        return None
    if versions := [each for each in schema.context_dependent_function_opset_versions if each <= write.opset]:
        types = [write.type(name).SerializeToString() for name in node.input]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                max(versions), node.SerializeToString(), types
            )
        except ValueError:
            return None
    elif versions := [each for each in schema.function_opset_versions if each <= write.opset]:
        body = schema.get_function_with_opset_version(max(versions))
    else:
        return None
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        return None
    settings = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.name}
    names = dict(zip(function.input, inputs_of(node, len(function.input)), strict=True))
    _splice(write, function.node, names, settings | {each.name: each for each in node.attribute})
    return [names.get(name, "") for name in function.output[: len(node.output)]]


def fold(write: Writer, node: NodeProto) -> Results:
    """Into constants, if it reads nothing else."""
    return [write.operand(result) for result in write.results(node)]


def _items(write: Writer, sequence: str) -> list[str]:
    if sequence not in write.sequences:
        raise Unknown
    return write.sequences[sequence]


def note_sequence(write: Writer, node: NodeProto) -> Results:
    """The node stays, and is dropped at the end if only the two rules below read it."""
    if node.op_type == "SplitToSequence":
        items = _parts(write, node)
    elif node.op_type == "SequenceInsert":
        sequence, item, place = inputs_of(node, 3)
        items = list(_items(write, sequence))
        items.insert(write.value(place).item() if place else len(items), item)
    else:
        items = list(node.input)
    write.sequences[node.output[0]] = items
    return None


def _parts(write: Writer, node: NodeProto) -> list[str]:
    (value, given), axis = inputs_of(node, 2), attribute(node, "axis", 0)
    side, lengths = write.shape(value)[axis], write.value(given) if given else np.array(1)
    ends = [0, *np.cumsum(lengths).tolist()] if lengths.ndim else [*range(0, side, lengths.item()), side]
    parts = [write.cut(value, axis, *span) for span in itertools.pairwise(ends)]
    return parts if given or attribute(node, "keepdims", 1) else [write("Squeeze", part, [axis]) for part in parts]


def item_at(write: Writer, node: NodeProto) -> Results:
    return _items(write, node.input[0])[int(write.value(node.input[1]).item())]


def join(write: Writer, node: NodeProto) -> Results:
    items, axis = _items(write, node.input[0]), attribute(node, "axis")
    if attribute(node, "new_axis"):
        items = [write("Unsqueeze", item, [axis]) for item in items]
    return write("Concat", *items, axis=axis)


RULES = {
    "If": branch,
    "NonZero": fold,  # which old exporters count with
    **dict.fromkeys(("SequenceConstruct", "SequenceEmpty", "SequenceInsert", "SplitToSequence"), note_sequence),
    "SequenceAt": item_at,
    "ConcatFromSequence": join,
    # tinygrad pairs grouped heads wrongly, and cuts a rotary table short.
    **dict.fromkeys(("Attention", "RotaryEmbedding"), expand),
}
