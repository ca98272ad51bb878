"""Finds the values that are too large for float16, and shows what a widened graph would give if they overflowed."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from stages.onnx_io import onnx_graph
from stages.reference.rewriting import Declared, NodeRewriter

LARGEST_HALF = 65504.0
_HEADROOM = np.float32(2.0**112)  # a number overflows float16 if this many times it overflows float32
_ROOTS = {"Sqrt", "Log", "Reciprocal", "Pow"}
_SCALINGS = {"Mul", "Div", "MatMul", "Gemm", "Conv"}  # with a constant, these leave a sum of squares one
_KEEPING = {  # these always do
    *("Abs", "Add", "AveragePool", "Cast", "Clip", "Concat", "Expand", "Flatten", "GlobalAveragePool", "Identity"),
    *("Max", "MaxPool", "Mean", "Min", "Pad", "ReduceMax", "ReduceMean", "ReduceSum", "Relu", "Reshape", "Squeeze"),
    *("Slice", "Split", "Sub", "Sum", "Transpose", "Unsqueeze"),
}


def watch(graph: GraphProto, values: Collection[str]) -> list[str]:
    """Adds an output with the largest size in each of the values, and returns their names in the order of those."""
    writer, watched = NodeRewriter(graph, "watched"), list[str]()

    def add(names: Collection[str]) -> None:
        for name in filter(values.__contains__, names):
            peak = writer.add("ReduceMax", writer.add("Abs", name), keepdims=0)
            graph.output.append(helper.make_tensor_value_info(peak, TensorProto.FLOAT, None))
            watched.append(name)

    add([value.name for value in onnx_graph.inputs(graph)])
    for node in writer.nodes:
        writer.keep(node)
        add(node.output)
    return watched


def let_overflow(graph: GraphProto, values: Collection[str]) -> None:
    """Gives the values float16's range, and leaves their digits as they are."""
    writer = NodeRewriter(graph, "overflowing")
    for node in writer.nodes:
        renamed = {name: writer.name() for name in node.output if name in values}
        node.output[:] = [renamed.get(name, name) for name in node.output]
        writer.keep(node)
        for name, wide in renamed.items():
            scaled = writer.add("Mul", wide, writer.constant(_HEADROOM))
            writer.add("Div", scaled, writer.constant(_HEADROOM), output=name)


def keep_where_tested(graph: GraphProto, declared: Mapping[str, Declared]) -> None:
    """A graph that asks whether a float16 value is infinite counts on the overflow, so it is part of what is right."""
    halves = {name for name, each in declared.items() if each.type == TensorProto.FLOAT16}
    writer = NodeRewriter(graph, "tested")
    for node in writer.nodes:
        if node.op_type in ("Cast", "Identity") and node.input[0] in halves:
            halves.add(node.output[0])
        elif node.op_type == "IsInf" and node.input[0] in halves:
            half = writer.add("Cast", node.input[0], to=TensorProto.FLOAT16)
            node.input[0] = writer.add("Cast", half, to=TensorProto.FLOAT)
        writer.keep(node)


def in_norms(graph: GraphProto) -> set[str]:
    """Finds the squares, their sums and the lengths which nothing reads but on the way to a root or a division."""
    varying, large = {value.name for value in onnx_graph.inputs(graph)}, set[str]()
    copied: dict[str, str] = {}
    passing: list[NodeProto] = []
    escaping = {value.name for value in graph.output}
    for node in graph.node:
        kind, moving = node.op_type, [copied.get(name, name) for name in node.input if name in varying]
        if not moving or kind in ("Shape", "Size"):
            continue
        varying.update(node.output)
        if kind in ("Identity", "Cast"):
            copied[node.output[0]] = moving[0]
        reads_large = not large.isdisjoint(node.input)
        if (kind in _ROOTS and node.input[0] in large) or (kind == "Div" and node.input[1] in large):
            large.update(node.output if kind == "Sqrt" else ())  # a length can still be too large for float16
            continue
        if kind in ("Pow", "ReduceSumSquare", "ReduceL2") or (kind == "Mul" and moving == moving[:1] * 2):
            large.update(node.output)
        elif reads_large and (kind in _KEEPING or (kind in _SCALINGS and len(moving) == 1)):
            large.update(node.output)
            passing.append(node)
            continue
        escaping.update(node.input)
    for node in reversed(passing):
        if not escaping.isdisjoint(node.output):
            escaping.update(node.input)
    return large - escaping


def origins(graph: GraphProto, overflowing: Collection[str], watched: Collection[str]) -> Iterator[str]:
    """Yields those of the overflowing values that are not computed straight from another."""
    large = set[str]()
    for node in graph.node:
        own, follows = [name for name in node.output if name in overflowing], not large.isdisjoint(node.input)
        yield from () if follows else own
        large.update(own, (name for name in node.output if follows and name not in watched))
