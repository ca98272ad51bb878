"""Writes tinygrad's scalar operations as C on vectors, and follows how each integer changes from lane to lane."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tinygrad.dtype import DType, dtypes
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import exec_alu

_C_TYPES = {
    dtypes.bool: "_Bool",
    dtypes.half: "__fp16",
    **{dtype: dtype.name for dtype in (dtypes.float32, dtypes.float64, *dtypes.ints)},
}
_MASKS = {1: dtypes.int8, 2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}
_NATIVE = {Ops.ADD, Ops.SUB, Ops.MUL, Ops.FDIV, Ops.NEG, Ops.AND, Ops.OR, Ops.XOR, Ops.SHL, Ops.SHR}


class NotVectorisable(Exception):
    """The kernel uses something that only tinygrad's own renderer knows."""


@dataclass(frozen=True)
class Value:
    """A C expression. A vector of booleans is held as int32 lanes of 0 or -1."""

    text: str
    dtype: DType
    is_vector: bool = False
    known: bool | None = None


@dataclass(frozen=True)
class Affine:
    """The int32 that is the sum of `terms` (variable, factor), `offset`, and `step` times the lane's number."""

    terms: tuple[tuple[str, int], ...] = ()
    offset: int = 0
    step: int = 0

    def plus(self, other: "Affine") -> "Affine":
        factors = dict(self.terms)
        for name, factor in other.terms:
            factors[name] = factors.get(name, 0) + factor
        terms = tuple(sorted((name, factor) for name, factor in factors.items() if factor))
        return Affine(terms, self.offset + other.offset, self.step + other.step)

    def times(self, scale: int) -> "Affine":
        return Affine(
            tuple((name, factor * scale) for name, factor in self.terms), self.offset * scale, self.step * scale
        )

    @property
    def is_constant(self) -> bool:
        return not self.terms and not self.step


Operand = Value | Affine


def truth(known: bool) -> Value:
    return Value(str(int(known)), dtypes.bool, known=known)


def c_type(dtype: DType) -> str:
    if dtype not in _C_TYPES:
        raise NotVectorisable(dtype.name)
    return _C_TYPES[dtype]


class Expressions:
    """The statements of one function. An expression that is still in scope is never written twice."""

    def __init__(self, lanes: int, scalar_code: Mapping[Ops, Callable[..., str]]) -> None:
        self.lanes, self._scalar_code = lanes, scalar_code
        self.lines: list[str] = []
        self.typedefs: dict[str, None] = {}
        self.scopes: list[dict[str, str]] = [{}]
        self.bounds: dict[str, tuple[int, int]] = {}
        self.divisors: dict[str, int] = {}  # each loop's counter is always a multiple of this

    def write(self, statement: str) -> None:
        self.lines.append("  " * len(self.scopes) + statement)

    def type_of(self, dtype: DType, is_vector: bool) -> str:
        if not is_vector:
            return c_type(dtype)
        element = c_type(dtypes.int32 if dtype == dtypes.bool else dtype)
        name = f"{element.replace(' ', '_').lstrip('_')}_x{self.lanes}"
        self.typedefs[f"typedef {element} {name} __attribute__((aligned(1), ext_vector_type({self.lanes})));"] = None
        return name

    def declare(self, declared_type: str, text: str) -> str:
        name = f"v{len(self.lines)}"
        self.write(f"{declared_type} {name} = {text};")
        return name

    def share(self, declared_type: str, text: str) -> str:
        key = f"{declared_type} {text}"
        for scope in self.scopes:
            if key in scope:
                return scope[key]
        self.scopes[-1][key] = name = self.declare(declared_type, text)
        return name

    def bind(self, text: str, dtype: DType, is_vector: bool) -> Value:
        return Value(self.share(self.type_of(dtype, is_vector), text), dtype, is_vector)

    def variable_part(self, index: Affine) -> str:
        return self.share("long", " + ".join(f"{name} * {factor}l" for name, factor in index.terms) or "0")

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        first = f"(int)({self.variable_part(operand)} + {operand.offset}l)"
        if not operand.step:
            return Value(first, dtypes.int32)
        steps = self.from_lanes([str(operand.step * lane) for lane in range(self.lanes)], dtypes.int32)
        return self.bind(f"{first} + {steps.text}", dtypes.int32, True)

    def vector(self, operand: Operand) -> Value:
        value = self.value(operand)
        if value.is_vector:
            return value
        text = f"-(int){value.text}" if value.dtype == dtypes.bool else value.text
        return self.bind(f"({self.type_of(value.dtype, True)})({text})", value.dtype, True)

    def lane(self, operand: Operand, lane: int) -> str:
        if isinstance(operand, Affine):
            return f"({self.variable_part(operand)} + {operand.offset + operand.step * lane}l)"
        if not operand.is_vector:
            return operand.text
        return f"({operand.text}[{lane}] != 0)" if operand.dtype == dtypes.bool else f"{operand.text}[{lane}]"

    def from_lanes(self, texts: list[str], dtype: DType) -> Value:
        sign = "-(int)" if dtype == dtypes.bool else ""
        return self.bind("{" + ", ".join(f"{sign}({text})" for text in texts) + "}", dtype, True)

    def _convert(self, text: str, dtype: DType) -> str:
        return f"__builtin_convertvector({text}, {self.type_of(dtype, True)})"

    def cast(self, operand: Operand, dtype: DType) -> Value:
        value = self.value(operand)
        if not value.is_vector:
            return self.bind(f"({c_type(dtype)}){value.text}", dtype, False)
        if dtype == dtypes.bool:
            return self.from_lanes([f"{self.lane(value, lane)} != 0" for lane in range(self.lanes)], dtype)
        return self.bind(
            self._convert(f"-{value.text}" if value.dtype == dtypes.bool else value.text, dtype), dtype, True
        )

    def bitcast(self, operand: Operand, dtype: DType) -> Value:
        value = self.value(operand)
        if dtypes.bool in (dtype, value.dtype):
            raise NotVectorisable("the bits of a boolean")
        source = self.bind(value.text, value.dtype, value.is_vector)
        return self.bind(
            f"__builtin_bit_cast({self.type_of(dtype, value.is_vector)}, {source.text})", dtype, value.is_vector
        )

    def _less(self, left: Affine, right: Affine) -> Value | None:
        gap = left.plus(right.times(-1))
        if all(name in self.bounds for name, _ in gap.terms):
            ends = [sorted(factor * end for end in self.bounds[name]) for name, factor in gap.terms]
            ends.append(sorted((0, gap.step * (self.lanes - 1))))
            lowest, highest = (gap.offset + sum(pair[side] for pair in ends) for side in (0, 1))
            if highest < 0 or lowest >= 0:
                return truth(highest < 0)
        return None if gap.step else self.bind(f"{self.variable_part(gap)} < {-gap.offset}l", dtypes.bool, False)

    def _masked(self, index: Affine, mask: int) -> Affine | None:
        """Some tinygrads wrap a padded index around its buffer. An aligned vector wraps as a whole."""
        parts = (index.offset, mask + 1, *(factor * self.divisors.get(name, 1) for name, factor in index.terms))
        if index.step != 1 or mask < 0 or any(part % self.lanes for part in parts):
            return None
        return Affine(((self.share("long", f"{self.lane(index, 0)} & {mask}l"), 1),), step=1)

    def _affine(self, op: Ops, dtype: DType, operands: list[Affine]) -> Operand | None:
        left, right = operands[0], operands[-1]
        if left.is_constant and right.is_constant and (right.offset or op not in (Ops.CDIV, Ops.CMOD)):
            result = exec_alu(op, dtype, [operand.offset for operand in operands])
            return truth(result) if dtype == dtypes.bool else Affine(offset=result)
        if op in (Ops.ADD, Ops.SUB):
            return left.plus(right if op is Ops.ADD else right.times(-1))
        if op is Ops.NEG:
            return left.times(-1)
        if op is Ops.MUL and (left.is_constant or right.is_constant):
            return right.times(left.offset) if left.is_constant else left.times(right.offset)
        if op is Ops.SHL and right.is_constant:
            return left.times(1 << right.offset)
        if op is Ops.AND and right.is_constant:
            return self._masked(left, right.offset)
        return self._less(left, right) if op is Ops.CMPLT else None

    def multiply_add(self, left: Operand, right: Operand, addend: Operand) -> Value:
        """Writes a single expression, because the compiler fuses only within one."""
        values = [self.value(operand) for operand in (left, right, addend)]
        text = "{} * {} + {}".format(*(value.text for value in values))
        return self.bind(text, values[0].dtype, any(value.is_vector for value in values))

    def compute(self, op: Ops, dtype: DType, operands: list[Operand]) -> Operand:
        integers = [operand for operand in operands if isinstance(operand, Affine)]
        if len(integers) == len(operands) and (result := self._affine(op, dtype, integers)):
            return result
        values = [self.value(operand) for operand in operands]
        if op not in self._scalar_code or values[-1].dtype == dtypes.half:
            raise NotVectorisable(f"{op.name} of {values[-1].dtype.name}")
        if dtype == dtypes.bool and values[0].dtype == dtypes.bool and op is not Ops.WHERE:
            if op is Ops.CMPNE and None not in (values[0].known, values[1].known):
                return truth(values[0].known != values[1].known)
            for fixed, other in (values, values[::-1]):
                if op in (Ops.AND, Ops.OR) and fixed.known is not None:
                    return other if fixed.known == (op is Ops.AND) else fixed
        code = self._scalar_code[op]
        if not any(value.is_vector for value in values):
            return self.bind(code(*(value.text for value in values), dtype), dtype, False)
        if op is Ops.WHERE:
            condition = values[0].text
            if values[0].is_vector and dtype != dtypes.bool:
                condition = self._convert(condition, _MASKS[dtype.itemsize])
            return self.bind(code(condition, *(self.vector(value).text for value in values[1:]), dtype), dtype, True)
        is_logic = op in (Ops.AND, Ops.OR, Ops.XOR, Ops.CMPNE, Ops.CMPEQ)
        if op not in _NATIVE | GroupOp.Comparison or (values[0].dtype == dtypes.bool and not is_logic):
            lanes = [code(*(self.lane(value, lane) for value in values), dtype) for lane in range(self.lanes)]
            return self.from_lanes([f"({c_type(dtype)}){text}" for text in lanes], dtype)
        text = code(*(self.vector(value).text for value in values), dtype)
        return self.bind(self._convert(text, dtype) if op in GroupOp.Comparison else text, dtype, True)
