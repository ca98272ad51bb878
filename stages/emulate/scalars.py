"""One instruction of a lowered GPU kernel, as a C expression for the host."""

import math
from collections.abc import Callable
from typing import Any

from tinygrad.dtype import AddrSpace, DType, dtypes, truncate
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from stages.protocol.describe import EmulatorFailed

_TYPES = {
    dtypes.bool: "_Bool",
    dtypes.half: "_Float16",
    **{dtype: dtype.name for dtype in (*dtypes.ints, dtypes.float, dtypes.double)},
}
_OPERATORS = {
    Ops.ADD: "{} + {}",
    Ops.SUB: "{} - {}",
    Ops.MUL: "{} * {}",
    Ops.FDIV: "{} / {}",
    # A GPU divides by zero without a trap, and kernels rely on that where the result is then discarded.
    Ops.CDIV: "{1} ? {0} / {1} : 0",
    Ops.CMOD: "{1} ? {0} % {1} : 0",
    Ops.AND: "{} & {}",
    Ops.OR: "{} | {}",
    Ops.XOR: "{} ^ {}",
    Ops.SHL: "{} << {}",
    Ops.SHR: "{} >> {}",
    Ops.CMPLT: "{} < {}",
    Ops.CMPEQ: "{} == {}",
    Ops.CMPNE: "{} != {}",
    Ops.MAX: "{0} < {1} ? {1} : {0}",
    Ops.WHERE: "{} ? {} : {}",
    Ops.NEG: "-{}",
    Ops.RECIPROCAL: "1 / {}",
}
_FUNCTIONS = {Ops.SQRT: "sqrt", Ops.EXP2: "exp2", Ops.LOG2: "log2", Ops.SIN: "sin", Ops.TRUNC: "trunc"}

Names = Callable[[UOp], str]


def unsupported(what: object) -> EmulatorFailed:
    return EmulatorFailed(
        f"The host emulator cannot run {what}, so this model cannot be cross-built. Build it on the device."
    )


def element_type(dtype: DType) -> str:
    if dtype not in _TYPES:
        raise unsupported(dtype)
    return _TYPES[dtype]


def is_address(uop: UOp) -> bool:
    return uop.op is not Ops.LOAD and uop.addrspace in (AddrSpace.GLOBAL, AddrSpace.LOCAL, AddrSpace.REG)


def _vector(dtype: DType, lanes: int) -> str:
    return element_type(dtype) if lanes == 1 else f"VECTOR({element_type(dtype).replace('_Bool', 'char')}, {lanes})"


def value_type(uop: UOp) -> str:
    return _vector(uop.dtype, uop.max_numel())


def literal(value: Any, dtype: DType) -> str:
    if not dtypes.is_float(dtype):
        text = f"{truncate[dtype](int(value)) % 2**64}ul"
    elif math.isnan(value):
        text = '__builtin_nan("")'
    else:
        text = float(value).hex().replace("inf", "__builtin_inf()")
    return f"(({element_type(dtype)}){text})"


def _is_texel(place: UOp) -> bool:
    return place.op is Ops.INDEX and len(place.src) == 3


def address(place: UOp, name: Names) -> str:
    memory = name(place.src[0])
    if _is_texel(place):
        return f"({memory} + ({name(place.src[1])} * {place.src[0].shape[1]} + {name(place.src[2])}) * 4)"
    if place.op in (Ops.INDEX, Ops.SHRINK):
        return f"({memory} + {name(place.src[1])})"
    return f"(({element_type(place.dtype)} *){memory})"


def _inside(texel: UOp, name: Names) -> str:
    height, width, _ = texel.src[0].shape
    return f"(unsigned){name(texel.src[1])} < {height} && (unsigned){name(texel.src[2])} < {width}"


def _contents(place: UOp, name: Names) -> str:
    held = _vector(place.src[0].dtype, 4) if _is_texel(place) else value_type(place)
    return f"*({held} *){name(place)}"


def store(uop: UOp, name: Names) -> str:
    place, value = uop.src
    if not _is_texel(place):
        return f"{_contents(place, name)} = {name(value)};"
    texel = f"__builtin_convertvector({name(value)}, {_vector(place.src[0].dtype, 4)})"
    return f"if ({_inside(place, name)}) {_contents(place, name)} = {texel};"


def _load(uop: UOp, name: Names) -> str:
    place, *gated = uop.src
    text = _contents(place, name)
    if _is_texel(place):
        # A texture reads as zero beyond its edges, which kernels use as padding.
        text = f"({_inside(place, name)} ? __builtin_convertvector({text}, {value_type(uop)}) : 0)"
    return f"{name(gated[1])} ? {text} : {name(gated[0])}" if gated else text


def expression(uop: UOp, name: Names) -> str:
    if uop.op is Ops.LOAD:
        return _load(uop, name)
    sources = [name(source) for source in uop.src]
    if uop.op in _OPERATORS and uop.max_numel() == 1:
        return _OPERATORS[uop.op].format(*sources)
    if uop.op in _FUNCTIONS:
        return f"__builtin_{_FUNCTIONS[uop.op]}{'' if uop.dtype == dtypes.double else 'f'}({sources[0]})"
    if uop.op is Ops.CAST:
        return sources[0] if uop.max_numel() == 1 else f"__builtin_convertvector({sources[0]}, {value_type(uop)})"
    if uop.op is Ops.BITCAST:
        return f"__builtin_bit_cast({value_type(uop)}, {sources[0]})"
    if uop.op is Ops.STACK:
        return "{" + ", ".join(sources) + "}"
    if uop.op is Ops.INDEX:
        return f"{sources[0]}[{sources[1]}]"
    raise unsupported(uop.op)
