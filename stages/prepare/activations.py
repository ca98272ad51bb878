"""Decides which values are written to memory, and in which layout.

Left alone, tinygrad fuses cheap arithmetic into the product that reads it, and so repeats it for every output channel.
It also keeps images as planes, where the channels that a vector or a warp wants side by side lie far apart.
"""

import math
from collections.abc import Iterable

import onnx_ir as ir

from stages.prepare.editing import shape_of
from stages.prepare.nodes import (
    Input,
    attribute,
    constant,
    known_shape,
    only_reader,
    producer,
    set_attribute,
    set_input,
)
from stages.prepare.operators import ELEMENTWISE, POOLS, PRODUCTS, VIEWS
from stages.prepare.writer import Results, Writer, rewrite

_REDUCTIONS = ("Reduce", "Global")  # the names of such operators begin so
_LEAST_STORED_WORK = 1 << 22  # multiplications; a smaller product takes less time than one more kernel


def downstream(graph: ir.Graph, values: Iterable[Input]) -> set[Input]:
    """These values, and all that are computed from them."""
    found = set(values)
    for node in graph:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def pad_ahead(model: ir.Model, on_gpu: bool = False) -> None:
    """Pads the input of each dense convolution beforehand, which takes the bounds checks out of its inner loop.

    Tensor cores lose less to those checks than to one more kernel. The first image needs one anyway, for its layout.
    """
    convolved = downstream(model.graph, (node.outputs[0] for node in model.graph if node.op_type == "Conv"))

    def rule(write: Writer, node: ir.Node) -> None:
        if node.op_type != "Conv" or not any(pads := attribute(node, "pads", [])) or attribute(node, "group", 1) != 1:
            return
        image, weights, half = node.inputs[0], constant(node.inputs[1]), len(pads) // 2
        if not (on_gpu and weights and weights.dtype == ir.DataType.FLOAT16 and image in convolved):
            set_input(node, 0, padded := write("Pad", image, [0, 0, *pads[:half], 0, 0, *pads[half:]]))
            padded.shape = ir.Shape([None] * (half + 2))
            set_attribute(node, "pads", [0] * len(pads))

    rewrite(model, rule)


def _images(graph: ir.Graph) -> set[Input]:
    """What convolutions read and write, and the results that keep such a value's axes."""
    images: set[Input] = set()
    for node in graph:
        if node.op_type == "Conv":
            images.update((node.inputs[0], node.outputs[0]))
        elif images.intersection(node.inputs) and node.op_type in ELEMENTWISE | POOLS | {"Concat", "Contiguous", "Pad"}:
            images.add(node.outputs[0])
    return {value for value in images if len(known_shape(value) or ()) > 2}


def store(model: ir.Model, values: set[Input], channels_last: bool) -> None:
    """Makes each of the values go through memory."""

    def rule(write: Writer, node: ir.Node) -> Results:
        if node.outputs[0] not in values:
            return None
        value, *others = node.inputs if node.op_type == "Contiguous" else write.copy(node, *node.inputs)
        if node.op_type != "Contiguous" and value and (copy := value.producer()):
            copy.name, value.shape = node.name, node.outputs[0].shape
        if not channels_last:
            return write("Contiguous", value), *others
        rank = len(node.outputs[0].shape or ())
        stored = write("Contiguous", write("Transpose", value, perm=[0, *range(2, rank), 1]))
        return write("Transpose", stored, perm=[0, rank - 1, *range(1, rank - 1)]), *others

    rewrite(model, rule)


def store_images(model: ir.Model) -> None:
    """Stores each image where it leaves a run of elementwise operations, with its channels innermost."""
    graph, images = model.graph, _images(model.graph)
    stored: set[Input] = set()
    ends: dict[Input, set[ir.Value]] = {}  # for each image, the stored values whose kernels compute it
    for node in reversed(graph):
        if (value := node.outputs[0]) not in images:
            continue
        fused = [reader for reader in value.consumers() if reader.op_type in ELEMENTWISE | {"Contiguous"}]
        ends[value] = {end for reader in fused for end in ends.get(reader.outputs[0], {reader.outputs[0]})}
        if node.op_type == "Contiguous" or len(fused) < len(value.consumers()) or len(ends[value]) > 1:
            stored.add(value)
            ends[value] = {value}
    # A kernel is tiled for one reduction, so where two meet, all but the last are stored.
    reductions: dict[Input, ir.Value | None] = {}  # for each value, the reduction in its kernel
    for node in graph:
        if node.op_type in POOLS | {"Conv"}:
            reductions[node.outputs[0]] = node.outputs[0]
        elif node.op_type in ELEMENTWISE:
            pending = [each for each in node.inputs if each in images and each not in stored and reductions.get(each)]
            stored.update(each for each in pending if reductions[each] is not reductions[pending[-1]])
            reductions[node.outputs[0]] = reductions[pending[-1]] if pending else None
    # Ahead of the first convolution, only what it reads is worth a kernel.
    worth_it = downstream(graph, filter(None, reductions.values()))
    worth_it.update(each for node in graph if node.op_type == "Conv" for each in node.inputs)
    store(model, stored & worth_it, channels_last=True)


def _is_read_through(node: ir.Node, on_gpu: bool) -> bool:
    """Whether a product may read through the node. A GPU scales a view, as attention does, for less than a kernel."""
    if not on_gpu or node.op_type not in ("Div", "Mul"):
        return node.op_type in VIEWS
    scale, scaled = constant(node.inputs[1]), producer(node.inputs[0])
    is_scalar = (shape_of(scale) if scale else known_shape(node.inputs[1])) in ((), (1,))
    return is_scalar and scaled is not None and scaled.op_type in VIEWS


def store_operands(model: ir.Model, on_gpu: bool = False) -> None:
    """Stores what a matrix product reads, and products that are joined or gathered, or all parts would compute them."""
    varying = downstream(model.graph, model.graph.inputs)
    stored: set[Input] = set()
    products: set[Input] = set()
    for node in model.graph:
        for value in node.inputs[:2] if node.op_type in PRODUCTS else ():
            while (source := producer(value)) and _is_read_through(source, on_gpu):
                value = source.inputs[0]
            stored.update({value} & varying)
        if node.op_type in PRODUCTS or (products.intersection(node.inputs) and node.op_type in ELEMENTWISE | VIEWS):
            products.add(node.outputs[0])
        if node.op_type == "Concat" or (on_gpu and node.op_type.startswith("Gather")):
            stored.update(products.intersection(node.inputs))
    store(model, stored & {node.outputs[0] for node in model.graph if len(node.outputs) == 1}, channels_last=False)


def store_joins(model: ir.Model) -> None:
    """Stores a concatenation, such as that of a class token and the patches, before a norm or a reduction reads it.

    Each of those would test which part it reads, and tinygrad 0.12 may never finish ordering such a kernel's loops.
    """
    varying, joined, stored = downstream(model.graph, model.graph.inputs), set[Input](), set[Input]()
    for node in model.graph:
        goes_on = node.op_type in ELEMENTWISE and any(each in joined and each not in stored for each in node.inputs)
        if goes_on or (node.op_type == "Concat" and node.outputs[0] in varying):
            joined.add(node.outputs[0])
        elif node.op_type.startswith(_REDUCTIONS) or node.op_type.endswith(("Normalization", "Softmax")):
            stored.update(joined.intersection(node.inputs[:1]))
    store(model, stored, channels_last=False)


def store_products(model: ir.Model, channels_last: bool = False) -> None:
    """Stores a large product, with its activation, before a mean or another reduction reads it.

    tinygrad would nest the two loops in one kernel, which has no tensor cores, and a thread only for each mean.
    """
    images, stored = _images(model.graph) if channels_last else set(), set[Input]()
    unstored: set[Input] = set()  # the results of large products, and what their kernels go on to compute
    for node in model.graph:
        if node.op_type in PRODUCTS | {"Conv"} and _work(node) >= _LEAST_STORED_WORK:
            unstored.add(node.outputs[0])
        elif node.op_type in ELEMENTWISE | VIEWS and unstored.intersection(node.inputs):
            unstored.update(node.outputs)
        elif node.op_type.startswith(_REDUCTIONS) and (value := node.inputs[0]) in unstored:
            while only_reader(value) and (source := producer(value)) and source.op_type in VIEWS - {"Split"}:
                value = source.inputs[0]
            stored.update([value] if only_reader(value) else [])  # tinygrad stores a value with several readers
    if stored - images:
        store(model, stored - images, channels_last=False)
    if stored & images:
        store(model, stored & images, channels_last=True)


def _work(node: ir.Node) -> int:
    """A product's multiplications, or 0 if a shape is not known."""
    left, right = (shape_of(x) if (x := constant(each)) else known_shape(each) or (0, 0) for each in node.inputs[:2])
    depth = math.prod(right[1:]) if node.op_type == "Conv" else left[0 if attribute(node, "transA") else -1]
    return depth * math.prod(known_shape(node.outputs[0]) or [0])
