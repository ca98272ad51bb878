"""Turns a source graph into the one whose values count as right: all float32, and clear of onnxruntime's faults."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from stages.onnx_io import onnx_graph

HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
# This gives the positions of the weights and of their zero point among an integer product's inputs.
_INTEGER_PRODUCTS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (1, 3)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (3, 5)),
}

# This gives the position of the weights, whose shape stands in for a missing `kernel_shape`.
_WINDOWS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "AveragePool": 0, "MaxPool": 0}


@dataclass(frozen=True)
class Declared:
    """A tensor as the source file has it."""

    type: int  # a TensorProto.DataType
    shape: tuple[int | None, ...]


class NodeRewriter:
    """Takes a graph's nodes out, so that they can be put back one by one with others between them."""

    def __init__(self, graph: GraphProto, prefix: str) -> None:
        self._graph, self._names = graph, (f"modelkiln {prefix} {number}" for number in itertools.count())
        self.nodes = [NodeProto.FromString(node.SerializeToString()) for node in graph.node]
        del graph.node[:]

    def name(self) -> str:
        return next(self._names)

    def keep(self, node: NodeProto) -> None:
        self._graph.node.append(node)

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or self.name()
        self.keep(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, value: Any) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value)))


def widen(graph: GraphProto) -> None:
    """Makes the graph compute in float32. Each weight is cast just before its first use, to save memory."""
    del graph.value_info[:]
    weights = {tensor.name for tensor in graph.initializer if tensor.data_type in HALVES}
    writer = NodeRewriter(graph, "wide")
    stored = {name: writer.name() for name in sorted(weights)}
    for each in (*graph.initializer, *graph.input):
        each.name = stored.get(each.name, each.name)
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type in HALVES and value.name not in stored.values():
            value.type.tensor_type.elem_type = TensorProto.FLOAT

    def cast(names: list[str]) -> None:
        for name in names:
            if name in stored:
                writer.add("Cast", stored.pop(name), output=name, to=TensorProto.FLOAT)

    for node in writer.nodes:
        cast(onnx_graph.reads(node))
        for item in node.attribute:
            if item.name in _TYPE_ATTRIBUTES and item.i in HALVES:
                item.i = TensorProto.FLOAT
            elif item.t.data_type in HALVES:
                item.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(item.t).astype(np.float32)))
            elif item.HasField("g"):
                widen(item.g)
        writer.keep(node)
    cast([value.name for value in graph.output])


def disguise_bfloat16(graph: GraphProto) -> dict[int, int]:
    """Relabels bfloat16 as float16, if the graph has no float16, so that onnxruntime can infer each value's type.

    Returns the original type for each substitute.
    """
    settings = (item for node in onnx_graph.nodes(graph) for item in node.attribute if item.name in _TYPE_ATTRIBUTES)
    fields = [
        *((item, "i") for item in settings),
        *((tensor, "data_type") for tensor in onnx_graph.tensors(graph)),
        *((value.type.tensor_type, "elem_type") for value in (*graph.input, *graph.value_info, *graph.output)),
    ]
    halves = [field for field in fields if getattr(*field) in HALVES]
    if {getattr(*field) for field in halves} != {TensorProto.BFLOAT16}:
        return {}
    for field in halves:
        setattr(*field, TensorProto.FLOAT16)
    return {TensorProto.FLOAT16: TensorProto.BFLOAT16}


def avoid_faults(graph: GraphProto, declared: Mapping[str, Declared]) -> bool:
    """Returns whether the graph had any of onnxruntime's known faults."""
    before, writer = [node.SerializeToString() for node in graph.node], NodeRewriter(graph, "sound")
    for node in writer.nodes:
        if node.op_type in _WINDOWS:
            _spell_out_padding(node, declared)
        if node.op_type in _INTEGER_PRODUCTS:
            _make_weights_unsigned(writer, node, declared)
        elif node.op_type == "TopK":  # `sorted=0` allows any order, and only a sorted one can be compared
            onnx_graph.arrange(node.attribute, [item for item in node.attribute if item.name != "sorted"])
        if node.op_type == "DFT":
            _transform_in_float64(writer, node, declared)
        else:
            writer.keep(node)
    return before != [node.SerializeToString() for node in graph.node]


def spell_out_sigmoids(graph: GraphProto) -> None:
    """Replaces Sigmoid in a float32 graph. onnxruntime's is off by up to 1e-7, which swamps a small probability."""
    writer = NodeRewriter(graph, "sigmoid")
    for node in writer.nodes:
        if node.op_type == "Sigmoid":
            odds = writer.add("Exp", writer.add("Neg", node.input[0]))
            writer.add("Reciprocal", writer.add("Add", odds, writer.constant(np.float32(1))), output=node.output[0])
        else:
            writer.keep(node)


def _transform_in_float64(writer: NodeRewriter, node: NodeProto, declared: Mapping[str, Declared]) -> None:
    """Where a DFT's exact result is zero, onnxruntime's error in float32 is larger than the tolerance.

    The sum of one value is where a noisy run rounds the input.
    """
    source, output = node.input[0], node.output[0]
    node.input[0], node.output[0] = writer.add("Cast", writer.add("Sum", source), to=TensorProto.DOUBLE), writer.name()
    writer.keep(node)
    writer.add("Cast", node.output[0], to=declared[source].type, output=output)


def _make_weights_unsigned(writer: NodeRewriter, node: NodeProto, declared: Mapping[str, Declared]) -> None:
    """On a processor without VNNI, onnxruntime's products of uint8 and int8 saturate. Those of two uint8 never do."""
    weights, zero_point = _INTEGER_PRODUCTS[node.op_type]
    if [declared[node.input[index]].type for index in (0, weights)] != [TensorProto.UINT8, TensorProto.INT8]:
        return
    node.input.extend([""] * (zero_point + 1 - len(node.input)))
    for index in (weights, zero_point):
        wide = writer.add("Cast", node.input[index] or writer.constant(np.int8(0)), to=TensorProto.INT32)
        shifted = writer.add("Add", wide, writer.constant(np.int32(128)))
        node.input[index] = writer.add("Cast", shifted, to=TensorProto.UINT8)


def _spell_out_padding(node: NodeProto, declared: Mapping[str, Declared]) -> None:
    """With `auto_pad`, onnxruntime cannot dilate, nor run a pool whose stride is longer than its window."""
    given = {item.name: item for item in node.attribute}
    if "auto_pad" not in given or not given["auto_pad"].s.startswith(b"SAME"):
        return
    sides, weights = (declared[node.input[place]].shape[2:] for place in (0, _WINDOWS[node.op_type]))
    kernel = given["kernel_shape"].ints if "kernel_shape" in given else weights
    strides, dilations = (given[name].ints if name in given else [1] * len(kernel) for name in ("strides", "dilations"))
    skips = "Pool" in node.op_type and any(stride > (width or 0) for stride, width in zip(strides, kernel, strict=True))
    if max(dilations, default=1) == 1 and not skips:
        return
    totals = []
    for side, width, stride, dilation in zip(sides, kernel, strides, dilations, strict=False):
        if width is None or (side is None and stride > 1):
            return
        totals.append(max(0, (width - 1) * dilation - ((side or 1) - 1) % stride))
    if totals:
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = less + more if given["auto_pad"].s == b"SAME_UPPER" else more + less
        given["auto_pad"].CopyFrom(helper.make_attribute("pads", pads))
