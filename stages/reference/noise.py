"""Puts rounding errors into a widened graph, so that runs of it show how far each output value may honestly move.

A tensor is rounded as `round(x * k) / k`. Each choice of `k` gives other errors of the same size. Equal values get
equal errors, as on a device, where the errors of a flat picture add up instead of averaging out.

Only digits are lost here. Nothing overflows, for the error of that would widen the tolerance that should catch it.
"""

import enum
import math
from collections.abc import Collection, Mapping

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from modelkiln_runtime.format.interface import states_among
from modelkiln_runtime.run.samples import Array
from stages.onnx_io import onnx_graph
from stages.reference.rewriting import HALVES, Declared, NodeRewriter

_FACTOR, _INVERSE, _DICE = "modelkiln factor", "modelkiln inverse", "modelkiln dice"
_DICE_COUNT = 8191  # a prime, so that the numbers do not repeat along any side of a tensor
LARGE = 2.0**14  # a tensor with values of this size could overflow on its way through float16
_SPLITTER, _LARGEST_SPLIT = 2.0**13 + 1, 1e38  # Veltkamp's splitting keeps 11 of float32's 24 bits
_MANY_VALUES = 1 << 22  # so many inexact values meet every rounding error with no `k`, which saves two passes
_LEAST_NORMAL = 2.0**-14  # below this, float16's steps shrink no further

# A small error in these operators' inputs can cause a large one in their outputs.
_CHOICES = {
    *("ArgMax", "ArgMin", "TopK", "Hardmax", "Sign", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("ThresholdedRelu", "Shrink", "Mod"),
}
_QUANTISERS = {"QuantizeLinear", "DynamicQuantizeLinear", "Round", "Floor", "Ceil"}
_REQUANTISERS = ("QLinear", "QGemm")  # these are prefixes of operators' names
_CLAMPS = {"Relu", "Clip", "Max", "Min"}
_NEAR_A_LIMIT = 2.0**-5  # a share of the mean size of the values that are clamped
_WIDE_INTEGERS = {getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (16, 32, 64)}
_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# These move or pick values, and round none.
_EXACT = {
    *("Abs", "Clip", "Compress", "Concat", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GatherElements"),
    *("GatherND", "GlobalMaxPool", "Identity", "IsInf", "IsNaN", "Max", "MaxPool", "Min", "Neg", "OneHot", "Pad"),
    *("ReduceMax", "ReduceMin", "Relu", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose"),
    *("Trilu", "Unsqueeze", "Where", "Round", "Floor", "Ceil", *_CHOICES - {"Mod"}),
}
# These round once, at the end. Any other operator rounds on the way too, which acts like an error in what it reads.
_ONE_ROUNDING = {"Add", "Sub", "Mul", "Cast", "CastLike"}
# These are computed as a difference of numbers near 1, so a small result has the error of 1.
_AROUND_ONE = {
    *("Tanh", "Erf", "Elu", "Selu", "Celu", "Softplus", "LogSoftmax", "Sinh", "Asinh", "Acosh", "Atanh", "Asin"),
    *("Acos", "Atan", "Cos", "Tan", "HardSigmoid"),
}
_GATED = {"Gelu", "FastGelu", "BiasGelu", "Mish", "HardSwish"}  # these multiply their input by such a difference
_SIGMOID_UNDERFLOW = 2.0**-8  # in float16, 1 / (1 + e^-x) is 0 where e^-x overflows; rounding this errs by as much


class Rounding(enum.Enum):
    EXACT = enum.auto()
    WATCHED = enum.auto()  # exact too, and the peak of each tensor is noted
    NONE = enum.auto()  # the baseline for the others, which differs from the exact run if there are `Roundings.clamps`
    SINGLE = enum.auto()  # every result is rounded to float32
    DECLARED = enum.auto()  # results that the file declares as float16 are rounded to that
    HALF = enum.auto()  # every result is rounded to float16


class Jumps(enum.Enum):
    """The kinds of operator that can turn a small error into a far larger one, which a few noisy runs may miss."""

    NONE = enum.auto()
    CHOICES = enum.auto()
    STEPS = enum.auto()  # quantisation


def factors(draw: int) -> dict[str, Array]:
    """The inputs that make a noisy graph round in its `draw`-th way."""
    factor = np.float32(1 + (draw + 1) * (math.sqrt(5) - 1) / 2 % 1)
    dice = np.random.default_rng(draw).random(_DICE_COUNT, np.float32) * 2 - 1
    return {_FACTOR: np.array(factor), _INVERSE: np.array(1 / factor), _DICE: dice}


class Roundings:
    """Finds where a sorted graph rounds. Values that depend on no input, such as shapes and indices, are left out."""

    def __init__(self, graph: GraphProto, declared: Mapping[str, Declared]) -> None:
        self._declared = declared
        self._operands: set[tuple[int, int]] = set()  # a node's number, and the place among its inputs
        self._results: set[str] = set()
        self._powers_of_two = {each.name for each in graph.initializer if _is_power_of_two(each)}
        states = states_among((each.name for each in graph.input), {each.name for each in graph.output})
        wide = [pair for pair in states.items() if self._type(pair[0]) == TensorProto.FLOAT]
        self.wide_states = frozenset(name for pair in wide for name in pair)
        self._carried = {name for pair in wide for name in _carried(graph, *pair)}
        varying, inexact = {value.name for value in onnx_graph.inputs(graph)}, set[str]()
        jumping, casts = {Jumps.NONE}, list[NodeProto]()
        for number, node in enumerate(graph.node):
            if node.op_type in ("Shape", "Size") or varying.isdisjoint(onnx_graph.reads(node)):
                continue
            varying.update(node.output)
            casts += [node] * (node.op_type in ("Cast", "CastLike") and self._is_float(node.output[0]))
            if rounds := self._rounds(node):
                self._results.update(filter(self._is_float, node.output))
            if rounds and node.op_type not in _ONE_ROUNDING and not self._divides_exactly(node):
                unrounded = varying.intersection(node.input) - (inexact - self._carried)
                exact = (place for place, name in enumerate(node.input) if name in unrounded)
                self._operands.update((number, place) for place in exact if self._is_float(node.input[place]))
            places = range(len(node.input))
            if node.op_type.startswith(_REQUANTISERS):  # it takes integers, and rounds their products with its scales
                self._operands.update((number, place) for place in places if self._is_float(node.input[place]))
            if not inexact.isdisjoint(node.input) or any((number, place) in self._operands for place in places):
                jumping.add(self._jumps(node))
            if rounds or not inexact.isdisjoint(node.input):
                inexact.update(filter(self._is_float, node.output))
        last = _last_nodes(graph)
        mixed = (node for number, node in enumerate(graph.node) if number not in last)
        noisy = (name for node in mixed if not inexact.isdisjoint(node.input) for name in node.output)
        self._many = {name for name in noisy if name in self._results and self._size(name) >= _MANY_VALUES}
        self.clamps = {
            number: clamped
            for number, node in last.items()
            if node.op_type in _CLAMPS and (clamped := next((name for name in node.input if name in inexact), None))
        }
        self._sums = {number: self._terms(node) for number, node in last.items() if node.op_type in _PRODUCTS}
        self.jumps = max(jumping, key=lambda jumps: jumps.value)
        rounded = (*self._results, *(graph.node[number].input[place] for number, place in self._operands))
        self.types = {declared[name].type for name in rounded}
        self.may_overflow = {*rounded, *(node.output[0] for node in casts)}
        self.casts_integers = any(self._type(node.input[0]) in _WIDE_INTEGERS for node in casts)

    def _type(self, name: str) -> int:
        return self._declared[name].type if name in self._declared else TensorProto.UNDEFINED

    def _size(self, name: str) -> int:
        return math.prod(side or 1 for side in self._declared[name].shape)

    def _is_float(self, name: str) -> bool:
        return self._type(name) in (TensorProto.FLOAT, *HALVES)

    def _rounds(self, node: NodeProto) -> bool:
        if node.op_type in ("Cast", "CastLike"):  # integers that become floats are mostly pixels and masks
            source, result = self._type(node.input[0]), self._type(node.output[0])
            return source != result and source in (TensorProto.FLOAT, TensorProto.DOUBLE)
        return node.op_type not in _EXACT

    def _terms(self, product: NodeProto) -> int:
        """How many products, at the least, are added up for each value of the result."""
        weights = self._declared.get(product.input[1])
        sides = [side or 1 for side in weights.shape] if weights else []
        given = {each.name: each.i for each in product.attribute}
        if len(sides) < 2 or product.op_type == "Conv":
            return math.prod(sides[1:] or sides)
        if product.op_type == "ConvTranspose":
            return max(1, sides[0] // given.get("group", 1))
        return sides[-1 if given.get("transB") else -2]

    def _divides_exactly(self, node: NodeProto) -> bool:
        """Whether the node quantises by a power of two. A tie is then exact on every device, so no noise is allowed."""
        return node.op_type == "QuantizeLinear" and node.input[1] in self._powers_of_two

    def _jumps(self, node: NodeProto) -> Jumps:
        whole = not self._is_float(node.output[0]) and self._type(node.output[0]) != TensorProto.DOUBLE
        truncates = node.op_type == "Cast" and whole and self._type(node.output[0]) != TensorProto.BOOL
        if truncates or node.op_type in _QUANTISERS or node.op_type.startswith(_REQUANTISERS):
            return Jumps.STEPS
        return Jumps.CHOICES if node.op_type in _CHOICES else Jumps.NONE

    def insert(
        self, graph: GraphProto, rounding: Rounding, shake: float, large: Collection[str] | None, opset: int
    ) -> None:
        """Adds rounding to `graph`, a copy of the one that was analysed. It gains the inputs that `factors` gives.

        With `shake`, each value is not rounded but moved at random, by up to that many times what rounding could.
        `large` names the values that may reach LARGE, which are slower to round. None stands for all.
        """
        graph.input.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, []) for name in (_FACTOR, _INVERSE))
        graph.input.append(helper.make_tensor_value_info(_DICE, TensorProto.FLOAT, [_DICE_COUNT]))
        writer = NodeRewriter(graph, "noisy")

        def precision(name: str, node: NodeProto) -> int | None:
            if rounding in (Rounding.NONE, Rounding.SINGLE):
                return TensorProto.FLOAT if rounding is Rounding.SINGLE else None
            if self._type(name) in HALVES:
                return self._type(name)
            if node.output[0] in self._carried:
                return TensorProto.FLOAT
            return TensorProto.FLOAT16 if rounding is Rounding.HALF else None

        def rounded(value: str, to: int, is_large: bool, output: str = "", is_many: bool = False) -> str:
            if shake:
                reach = shake * 2.0 ** -{TensorProto.FLOAT16: 11, TensorProto.BFLOAT16: 8}.get(to, 24)  # type: ignore[call-overload]
                return writer.add("Mul", value, _gain(writer, value, reach, len(graph.node), opset), output=output)
            if is_many and to in HALVES and not is_large:
                return _through(writer, value, to, output)
            value = writer.add("Mul", value, _FACTOR)
            if to == TensorProto.FLOAT16 and is_large:
                value = _to_11_bits(writer, value)
            elif to in HALVES:
                value = _through(writer, value, to)
            return writer.add("Mul", value, _INVERSE, output=output)

        for number, node in enumerate(writer.nodes):
            is_large = large is None or any(name in large for name in (*node.input, *node.output))
            for place, name in enumerate(node.input):
                if (number, place) in self._operands and (to := precision(name, node)):
                    node.input[place] = rounded(name, to, is_large)
                elif rounding is Rounding.HALF and node.op_type in _PRODUCTS and self._type(name) == TensorProto.DOUBLE:
                    narrow = writer.add("Cast", name, to=TensorProto.FLOAT)  # a texture rounds even a float64 operand
                    narrow = rounded(narrow, TensorProto.FLOAT16, is_large=True)
                    node.input[place] = writer.add("Cast", narrow, to=TensorProto.DOUBLE)
            results = []
            for place, name in enumerate(node.output):
                if name in self._results and (to := precision(name, node)):
                    node.output[place] = writer.name()
                    results.append((node.output[place], to, name))
            if number in self.clamps and not shake:
                _reflect(writer, node, self.clamps[number])
            else:
                writer.keep(node)
            for exact, to, name in results:
                underflows = number in self._sums and to == TensorProto.FLOAT16 and not shake
                value = _with_subnormal_terms(writer, exact, self._sums[number]) if underflows else exact
                is_many = name in self._many
                if offset := _offset(writer, node, to):
                    shifted = rounded(writer.add("Add", value, offset), to, is_large, is_many=is_many)
                    writer.add("Sub", shifted, offset, output=name)
                else:
                    rounded(value, to, is_large, name, is_many)


def _through(writer: NodeRewriter, value: str, to: int, output: str = "") -> str:
    return writer.add("Cast", writer.add("Cast", value, to=to), to=TensorProto.FLOAT, output=output)


def _within(writer: NodeRewriter, value: str, limit: float) -> str:
    return writer.add(
        "Max", writer.add("Min", value, writer.constant(np.float32(limit))), writer.constant(np.float32(-limit))
    )


def _to_11_bits(writer: NodeRewriter, value: str) -> str:
    """Rounds about as float16 would if it had no largest number."""
    excess = writer.add("Sub", value, held := _within(writer, value, LARGE))
    split = _within(writer, writer.add("Mul", excess, writer.constant(np.float32(_SPLITTER))), _LARGEST_SPLIT)
    rounded = writer.add("Sub", split, writer.add("Sub", split, excess))
    return writer.add("Add", _through(writer, held, TensorProto.FLOAT16), rounded)


def _with_subnormal_terms(writer: NodeRewriter, total: str, terms: int) -> str:
    """Gives a subnormal sum of products the errors of its terms, and leaves any other sum as it is.

    A device may round each product to float16 before it adds them up. A subnormal one is then off by up to half a
    fixed step, however small it is, and n such errors add up to that of a step √n times as wide.
    """
    wider, held = writer.constant(np.float32(math.sqrt(terms))), _within(writer, total, _LEAST_NORMAL)
    coarse = _through(writer, writer.add("Mul", held, writer.add("Div", _FACTOR, wider)), TensorProto.FLOAT16)
    error = writer.add("Sub", writer.add("Mul", coarse, writer.add("Mul", _INVERSE, wider)), held)
    is_subnormal = writer.add("Less", writer.add("Abs", total), writer.constant(np.float32(_LEAST_NORMAL)))
    mask = writer.add("Cast", is_subnormal, to=TensorProto.FLOAT)  # the oldest opsets have no Where
    return writer.add("Add", total, writer.add("Mul", error, mask))


def _gain(writer: NodeRewriter, value: str, reach: float, seed: int, opset: int) -> str:
    """Random numbers within `reach` of 1. onnxruntime's own would depend on the order of the runs."""
    start = writer.constant([seed * 1009 % _DICE_COUNT])
    stop = writer.add("Add", start, writer.add("Size", value))
    times = writer.add("Add", writer.add("Div", stop, writer.constant(_DICE_COUNT)), writer.constant(1))
    dice = writer.add("Slice" if opset >= 10 else "DynamicSlice", writer.add("Tile", _DICE, times), start, stop)
    moves = writer.add(
        "Mul", writer.add("Reshape", dice, writer.add("Shape", value)), writer.constant(np.float32(reach))
    )
    return writer.add("Add", moves, writer.constant(np.float32(1)))


def _reflect(writer: NodeRewriter, clamp: NodeProto, value: str) -> None:
    """Keeps a clamp from hiding errors: a value that a Relu holds at 0 shows none, however near to 0 it was.

    So what lies just past the limit is mirrored back inside it, and brings its error along.
    """
    output, clamp.output[0] = clamp.output[0], writer.name()
    writer.keep(clamp)
    size = writer.add("ReduceMean", writer.add("Abs", value), keepdims=0)
    near = writer.add("Mul", size, writer.constant(np.float32(_NEAR_A_LIMIT)))
    past = writer.add("Sub", clamp.output[0], value)
    mirrored = writer.add("Max", writer.add("Min", past, near), writer.add("Neg", near))
    writer.add("Add", clamp.output[0], mirrored, output=output)


def _offset(writer: NodeRewriter, node: NodeProto, precision: int) -> str | None:
    """Returns the number that an operator in effect adds to its result while rounding it, if there is one."""
    if node.op_type in _GATED:
        return str(node.input[0])
    if node.op_type in _AROUND_ONE:
        return writer.constant(np.float32(1))
    if node.op_type == "Sigmoid" and precision == TensorProto.FLOAT16:
        return writer.constant(np.float32(_SIGMOID_UNDERFLOW))
    return None


def _is_power_of_two(tensor: TensorProto) -> bool:
    is_scale = tensor.data_type == TensorProto.FLOAT and math.prod(tensor.dims) == 1 and not tensor.external_data
    return is_scale and math.frexp(numpy_helper.to_array(tensor).item())[0] == 0.5


def _carried(graph: GraphProto, state: str, successor: str) -> set[str]:
    """The values through which a state reaches its successor with no more than plain arithmetic.

    No target may round these to float16. A slow average or a clock would lose each frame's small step, and stall.
    """
    later, earlier = {state}, {successor}
    for node in (nodes := [node for node in graph.node if node.op_type in {*_EXACT, *_ONE_ROUNDING, "Div"}]):
        later.update(node.output if later.intersection(node.input) else ())
    for node in reversed(nodes):
        earlier.update(node.input if earlier.intersection(node.output) else ())
    return later & earlier


def _last_nodes(graph: GraphProto) -> dict[int, NodeProto]:
    """Finds, by their numbers, the nodes that reach an output with no product after them to mix their errors."""
    unmixed, last = {value.name for value in graph.output}, {}
    for number, node in reversed(list(enumerate(graph.node))):
        if not unmixed.isdisjoint(node.output):
            last[number] = node
            unmixed.update(() if node.op_type in _PRODUCTS else node.input)
    return last
