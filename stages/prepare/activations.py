"""Decides which values are written to memory, and in which layout.

Left alone, tinygrad fuses cheap arithmetic into the product that reads it, and so repeats it for every output channel.
It also keeps images as planes, where the channels that a vector or a warp wants side by side lie far apart.
"""

import numpy as np
from onnx import NodeProto

from stages.prepare.editing import Graph, attribute, set_attribute
from stages.prepare.operators import ELEMENTWISE, POOLS, PRODUCTS, VIEWS


def pad_ahead(graph: Graph, on_gpu: bool = False) -> None:
    """Pads the input of each dense convolution beforehand, which takes the bounds checks out of its inner loop.

    Tensor cores lose less to those checks than to one more kernel. The first image needs one anyway, for its layout.
    """
    convolved: set[str] = set()
    for node in graph.take_nodes():
        pads = attribute(node, "pads", []) if node.op_type == "Conv" else []
        if node.op_type == "Conv" or convolved.intersection(node.input):
            convolved.update(node.output)
        weights = graph.constants.get(node.input[1]) if pads else None
        if on_gpu and weights and weights.dtype == np.float16 and node.input[0] in convolved:
            pads = []
        if any(pads) and attribute(node, "group", 1) == 1 and attribute(node, "auto_pad", b"NOTSET") == b"NOTSET":
            half, image = len(pads) // 2, node.input[0]
            amounts = [0, 0, *pads[:half], 0, 0, *pads[half:]]
            if graph.opset < 11:
                node.input[0] = graph.append("Pad", image, pads=amounts)
            else:
                node.input[0] = graph.append("Pad", image, graph.integers(amounts))
            graph.shapes[node.input[0]] = (None,) * (half + 2)
            set_attribute(node, "pads", [0] * len(pads))
        graph.nodes.append(node)


def _images(graph: Graph) -> set[str]:
    """What convolutions read and write, and what keeps such a value's axes."""
    images: set[str] = set()
    for node in graph.nodes:
        if node.op_type == "Conv":
            images.update((node.input[0], node.output[0]))
        elif node.op_type in ELEMENTWISE | POOLS | {"Concat", "Contiguous", "Pad"} and images.intersection(node.input):
            images.add(node.output[0])
    return {name for name in images if len(graph.shapes.get(name, ())) > 2}


def _store(graph: Graph, node: NodeProto, channels_last: bool) -> None:
    """Appends the node, with its result going through memory."""
    name = node.output[0]
    if node.op_type == "Contiguous":
        value = node.input[0]
    else:
        node.output[0] = value = graph.fresh_name()
        graph.shapes[value] = graph.shapes.get(name, (None,))
        graph.nodes.append(node)
    if channels_last:
        rank = len(graph.shapes[name])
        value = graph.append("Contiguous", graph.append("Transpose", value, perm=[0, *range(2, rank), 1]))
        graph.append("Transpose", value, output=name, perm=[0, rank - 1, *range(1, rank - 1)])
    else:
        graph.append("Contiguous", value, output=name)


def store_images(graph: Graph) -> None:
    """Stores each image where it leaves a run of elementwise operations, with its channels innermost."""
    images, readers = _images(graph), graph.readers()
    stored: set[str] = set()
    ends: dict[str, set[str]] = {}  # the stored values whose kernels compute this one
    for node in reversed(graph.nodes):
        if (name := node.output[0]) not in images:
            continue
        fused = [reader for reader in readers[name] if reader.op_type in ELEMENTWISE | {"Contiguous"}]
        ends[name] = {end for reader in fused for end in ends.get(reader.output[0], {reader.output[0]})}
        is_read_otherwise = len(fused) < len(readers[name])
        if node.op_type == "Contiguous" or is_read_otherwise or len(ends[name]) > 1:
            stored.add(name)
            ends[name] = {name}
    # A kernel is tiled for one reduction, so where two meet, all but the last are stored.
    reductions: dict[str, set[str]] = {}
    for node in graph.nodes:
        if node.op_type in POOLS | {"Conv"}:
            reductions[node.output[0]] = {node.output[0]}
        elif node.op_type in ELEMENTWISE:
            pending = [name for name in node.input if name in images and name not in stored and reductions.get(name)]
            stored.update(name for name in pending if reductions[name] != reductions[pending[-1]])
            reductions[node.output[0]] = reductions[pending[-1]] if pending else set()
    computed = set().union(*(reduced for reduced in reductions.values()))
    for node in graph.nodes:
        if computed.intersection(node.input):
            computed.update(node.output)
    for node in graph.take_nodes():
        name = node.output[0]
        # Ahead of the first convolution, only what it reads is worth a kernel.
        is_stem = name not in computed and not any(reader.op_type == "Conv" for reader in readers[name])
        if name in stored and not is_stem:
            _store(graph, node, channels_last=True)
        else:
            graph.nodes.append(node)


def _passed_on(graph: Graph, node: NodeProto, writers: dict[str, NodeProto], on_gpu: bool) -> bool:
    """Whether a product may read through the node. A GPU scales a view, as attention does, for less than a kernel."""
    if not on_gpu or node.op_type not in ("Div", "Mul"):
        return node.op_type in VIEWS
    scale = graph.constants.get(node.input[1])
    is_scalar = (scale.shape if scale else graph.shapes.get(node.input[1])) in ((), (1,))
    return is_scalar and node.input[0] in writers and writers[node.input[0]].op_type in VIEWS


def store_operands(graph: Graph, on_gpu: bool = False) -> None:
    """Stores what a matrix product reads, and products that are joined or gathered, or all parts would compute them."""
    writers = {name: node for node in graph.nodes for name in node.output}
    varying = {value.name for value in graph.model.graph.input} - set(graph.constants)
    stored: set[str] = set()
    products: set[str] = set()
    for node in graph.nodes:
        if varying.intersection(node.input):
            varying.update(node.output)
        for name in node.input[:2] if node.op_type in PRODUCTS else ():
            while name in writers and _passed_on(graph, writers[name], writers, on_gpu):
                name = writers[name].input[0]
            if name in writers and name in varying:
                stored.add(name)
        if node.op_type in PRODUCTS or (node.op_type in ELEMENTWISE | VIEWS and products.intersection(node.input)):
            products.update(node.output[:1])
        if node.op_type == "Concat" or (on_gpu and node.op_type.startswith("Gather")):
            stored.update(products.intersection(node.input))
    for node in graph.take_nodes():
        if node.output[0] in stored and len(node.output) == 1:
            _store(graph, node, channels_last=False)
        else:
            graph.nodes.append(node)
