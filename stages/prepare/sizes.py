"""Pads the awkward sides of large products with zeros, such as 1,025 tokens or 58 channels, and cuts the result back.

tinygrad uses tensor cores, vectors and tiles only along a side that they divide.
"""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from stages.prepare.editing import array_of, lazy
from stages.prepare.nodes import Input, attribute, constant
from stages.prepare.operators import PRODUCTS
from stages.prepare.writer import Results, Writer, rewrite

# A product with fewer multiplications takes less time than the kernels that padding adds.
_LEAST_WORK, _LEAST_WORK_ON_A_GPU = 1 << 22, 1 << 26
_MOST_WASTE = 1 / 8  # of a side, for a rounder size than is needed
_SHORTEST = 32  # along a shorter side, too little is computed from each value to pay for its copy

_Side = dict[int, int]  # the axis along which it runs, for each of the node's inputs that has it, and for the result
_RESULT = -1


def round_sizes(model: ir.Model, on_gpu: bool, stores_weights: bool) -> None:
    """Without `stores_weights`, nodes pad the weights, and a JIT runs those only once."""
    least_work = _LEAST_WORK_ON_A_GPU if on_gpu else _LEAST_WORK

    def rule(write: Writer, node: ir.Node) -> Results:
        if not (sides := _sides(write, node)) or write.dtype(node.inputs[0]).kind != "f":
            return None
        shapes = {_RESULT: write.result_shape(node), **dict(enumerate(map(write.shape, node.inputs)))}
        lengths = [next(shapes[place][axis] for place, axis in side.items()) for side in sides]
        pixels = math.prod(shapes[_RESULT]) // lengths[1]
        depth = lengths[0] * (math.prod(shapes[1][2:]) if node.op_type == "Conv" else 1)
        if pixels * lengths[1] * depth < least_work or min(pixels, depth, *lengths[1:]) < _SHORTEST:
            return None
        has_tensor_cores = on_gpu and node.op_type in PRODUCTS and write.dtype(node.inputs[0]) == np.float16
        added: dict[int, dict[int, int]] = {place: {} for place in shapes}
        for side, length in zip(sides, lengths, strict=True):
            if extra := _extra(length, has_tensor_cores):
                for place, axis in side.items():
                    added[place][axis] = extra
        if not any(added.values()):
            return None
        inputs = [_padded(write, each, added[place], stores_weights) for place, each in enumerate(node.inputs)]
        result = write.shaped(write.copy(node, *inputs)[0])
        if added[_RESULT]:  # if it were not stored whole, tinygrad would compute only the awkward part that is read
            result = write.shaped(write("Contiguous", result))
        for axis in added[_RESULT]:
            result = write.cut(result, axis, 0, shapes[_RESULT][axis])
        return result

    rewrite(model, rule)


def _sides(write: Writer, node: ir.Node) -> list[_Side]:
    """The side that is summed over, that of the outputs, and for a matrix product that of the rows."""
    if node.op_type == "Conv" and attribute(node, "group", 1) == 1:
        return [{0: 1, 1: 1}, {1: 0, _RESULT: 1, **dict.fromkeys(range(2, len(node.inputs)), 0)}]
    if node.op_type not in PRODUCTS or min(map(write.rank, node.inputs[:2])) < 2:
        return []
    left, right = (int(bool(attribute(node, name))) for name in ("transA", "transB"))
    sides = [{0: -1 - left, 1: right - 2}, {1: -1 - right, _RESULT: -1}, {0: left - 2, _RESULT: -2}]
    for bias in node.inputs[2:]:
        for axis in range(-write.rank(bias), 0):
            sides[-axis] |= {2: axis} if write.shape(bias)[axis] > 1 else {}
    return sides


def _extra(length: int, has_tensor_cores: bool) -> int:
    """Tensor cores take 16 values at a time, and tinygrad's own tiles 3 or 4. Rounder sizes allow larger tiles."""
    tiles, multiples = ((16,), (64, 32, 16)) if has_tensor_cores else ((3, 4), (16, 8, 4))
    if any(length % tile == 0 for tile in tiles):
        return 0
    extras = [-length % each for each in multiples]
    return next((each for each in extras if each <= length * _MOST_WASTE), extras[-1])


def _padded(write: Writer, value: Input, added: Mapping[int, int], stores_weights: bool) -> Input:
    if not added:
        return value
    shape = write.shape(value)
    after = [added.get(axis, added.get(axis - len(shape), 0)) for axis in range(len(shape))]
    if stores_weights and (tensor := constant(value)):
        grown = np.add(shape, after).tolist()
        return write.operand(lazy(grown, tensor.dtype, lambda: np.pad(array_of(tensor), [(0, x) for x in after])))
    return write.shaped(write("Contiguous", write("Pad", value, [0] * len(shape) + after)))
