"""Keeps sums of squares in float32, from the squaring to the division by their root.

A value of 256 has a square that float16 cannot hold, and a norm that divides by the infinite sum gives zeros.
"""

import onnx_ir as ir
from numpy import float16, float32

from stages.prepare.nodes import Input, attribute, producer
from stages.prepare.operators import POOLS, PRODUCTS, VIEWS
from stages.prepare.writer import Results, Writer, rewrite

_ROOTS = {"Sqrt", "Log", "Reciprocal"}  # these make a large value small again
_WHOLE_NORMS = {"LRN", "SkipLayerNormalization"}  # tinygrad squares in the type of their input
_MAY_SQUARE = {"Pow", "ReduceL2", "ReduceSumSquare", *_WHOLE_NORMS}
_PRODUCTS = PRODUCTS | {"Conv"}
# The result of these is still a length, such as one that is kept from being zero.
_GUARDS = {"Add", "Cast", "Clip", "Contiguous", "Expand", "Max", "Reciprocal", *VIEWS}
# The result of these is still a sum of squares. So is that of a product with a constant.
_SUMS = {
    *("Abs", "Concat", "GlobalAveragePool", "Mean", "Min", "Pad", "ReduceMax", "ReduceMean", "ReduceSum", "Relu"),
    *("Sub", "Sum", *POOLS, *_GUARDS),
}
_TEXTURE_SHARE = float32(2.0**-15)  # a value that this brings below 1 fits a texture of float16


def keep_squares_wide(model: ir.Model) -> None:
    if not any(node.op_type in _MAY_SQUARE or _is_by_itself(node) for node in model.graph):
        return
    nodes, wide = _norms(model), dict[Input, Input]()

    def rule(write: Writer, node: ir.Node) -> Results:
        if node not in nodes:
            return None
        dtype = attribute(node, "to") or ir.DataType.from_numpy(write.dtype(node.inputs[0]))
        is_as_wide = dtype == ir.DataType.FLOAT and node.op_type not in ("Cast", *_PRODUCTS)
        if is_as_wide or dtype not in (ir.DataType.FLOAT16, ir.DataType.FLOAT):
            return None
        inputs = [wide.get(each) or _widened(write, each) for each in node.inputs]
        results: list[Input]
        if node.op_type == "Cast":
            results = [write.cast(inputs[0], float32)]
        elif node.op_type in _PRODUCTS:
            results = [_product(write, node, inputs)]
        else:  # an exponent stays a constant, so that tinygrad can turn the power into a product
            results = [*write.copy(node, *([inputs[0], node.inputs[1]] if node.op_type == "Pow" else inputs))]
        own = [write("Cast", each, to=dtype) for each in results]
        wide.update(zip(own, results, strict=True))
        return own

    if nodes:
        rewrite(model, rule)


def _widened(write: Writer, value: Input) -> Input:
    return write.cast(value, float32) if value and write.dtype(value) == float16 else value


def _product(write: Writer, node: ir.Node, inputs: list[Input]) -> Input:
    """A comma device reads what it multiplies from textures of float16, whatever the type. So squares are scaled down
    until the largest fits, and the result is scaled up again. Any bias is scaled with them.
    """
    squares = int(write.is_constant(node.inputs[0]))
    largest = write.reduce("ReduceMax", write("Abs", inputs[squares]), [], keepdims=0)
    scale = write("Max", write("Mul", largest, _TEXTURE_SHARE), float32(1))
    scaled = (write("Div", each, scale) if place in (squares, 2) else each for place, each in enumerate(inputs))
    return write("Mul", write.copy(node, *scaled)[0], scale)


def _norms(model: ir.Model) -> set[ir.Node]:
    """The nodes on every way from a square, through sums, to a root, and on to the division by that."""
    squares, sums, lengths, found = (set[ir.Node | None]() for _ in range(4))

    def survey(write: Writer, node: ir.Node) -> None:
        operator, sources = node.op_type, [producer(each) for each in node.inputs]
        are_squared = [each in squares or each in sums for each in sources]
        power = write.value(node.inputs[1]).max() if operator == "Pow" else 1
        if power > 1 or operator == "ReduceSumSquare" or _is_by_itself(node):
            squares.update([] if write.is_constant(node.inputs[0]) else [node])
            return
        is_root = any(are_squared) and (power < 1 or operator in _ROOTS)
        reads_length = not lengths.isdisjoint(sources)
        divides = (operator == "Div" and are_squared[1]) or (operator in ("Div", "Mul") and reads_length)
        is_scaled = operator in ("Mul", "Div", *_PRODUCTS) and any(map(write.is_constant, node.inputs[:2]))
        if is_root or divides or operator in _WHOLE_NORMS:
            found.add(node)
        if is_root or operator == "ReduceL2" or (reads_length and operator in _GUARDS):
            lengths.add(node)
        if any(are_squared) and (is_scaled or operator in _SUMS):
            sums.add(node)

    rewrite(model, survey)
    on_the_way = squares | sums | lengths
    for node in reversed(model.graph):
        if node in found and node not in squares and node.op_type not in _WHOLE_NORMS:
            found.update(on_the_way.intersection(map(producer, node.inputs)))
    return {node for node in found if node}


def _is_by_itself(node: ir.Node) -> bool:
    """Whether the node multiplies a value by itself."""
    return node.op_type == "Mul" and len({_origin(each) for each in node.inputs}) == 1


def _origin(value: Input) -> Input:
    while (source := producer(value)) and source.op_type in ("Identity", "Cast"):
        value = source.inputs[0]
    return value
