"""Turns a kernel that tinygrad lowered to scalar loops into C that works on register tiles of vectors.

tinygrad's own upcasts copy every operation for every element, which is slow to lower and leaves the compiler to find
the vectors again. Here the lowered program stays scalar, and so stays a true account of what the kernel computes. Only
its source differs: a tiled loop takes longer steps, and each store in it is written once for each place in the tile.
"""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.renderer import Renderer
from tinygrad.uop import GroupOp, Ops
from tinygrad.uop.ops import AxisType, UOp

from stages.accelerate.kernels.cpu.vector_values import (
    Affine,
    Expressions,
    NotVectorisable,
    Operand,
    Value,
    c_type,
    truth,
)
from stages.accelerate.kernels.loop_nest import element_of, length_of

_Place = dict[UOp, Operand]  # what is known at one place of a tile; at first, the loop counters


@dataclass(frozen=True)
class LoopTile:
    copies: int = 1
    lanes: int = 1


@dataclass(frozen=True)
class _Accumulator:
    loops: tuple[UOp, ...]  # those that were open where it began
    names: dict[tuple[Operand, ...], str]
    is_vector: bool


def _space(buffer: UOp) -> Any:
    return getattr(buffer.dtype, "addrspace", None) or buffer.addrspace


def _name(buffer: UOp) -> str:
    return f"data{getattr(buffer.arg, 'slot', buffer.arg)}"


def _is_constant(node: UOp) -> bool:
    """Newer trees give a constant its type by a cast."""
    return (node.src[0] if node.op is Ops.CAST else node).op is Ops.CONST


def _buffer(index: UOp) -> UOp:
    buffer = index.src[0]
    while buffer.op is Ops.AFTER:
        buffer = buffer.src[0]
    if index.op is not Ops.INDEX or (_space(buffer) is AddrSpace.REG and length_of(buffer) != 1):
        raise NotVectorisable("an access of several elements")
    return buffer


def _literal(node: UOp) -> Operand:
    number = (node.src[0] if node.op is Ops.CAST else node).arg
    if node.dtype == dtypes.bool:
        return truth(bool(number))
    if node.dtype == dtypes.int32:
        return Affine(offset=int(number))
    if dtypes.is_int(node.dtype):
        text = f"{int(number) % (1 << 64)}ul"
    elif math.isfinite(number):
        text = repr(float(number))
    else:
        text = '__builtin_nan("")' if math.isnan(number) else f"{'-' if number < 0 else ''}__builtin_inf()"
    return Value(f"(({c_type(node.dtype)}){text})", node.dtype)


class _Writer:
    def __init__(self, program: Sequence[UOp], tiles: Mapping[int, LoopTile], renderer: Renderer) -> None:
        self._program = program
        self._tiles = {node: tiles.get(node.arg[0], LoopTile()) for node in program if node.op is Ops.RANGE}
        self._uses = Counter(source for node in program for source in node.src)
        self._counters: dict[UOp, list[Affine]] = {}  # each open loop has one for each copy
        self._accumulators: dict[UOp, _Accumulator] = {}
        self.code = Expressions(max((tile.lanes for tile in tiles.values()), default=1), renderer.code_for_op)

    def statements(self, start: int, stop: int) -> None:
        position = start
        while position < stop:
            node = self._program[position]
            if node.op is Ops.RANGE:
                end = next(
                    at
                    for at in range(position, stop)
                    if self._program[at].src[1:] == (node,) and self._program[at].op is Ops.END
                )
                self._loop(node, position + 1, end)
                position = end
            elif node.op is Ops.STORE:
                before = self._program[position - 1]
                self._store(node, before.src[0] if before.op is Ops.IF else None)
            elif node.op is Ops.BARRIER:
                raise NotVectorisable(node.op.name)
            position += 1

    def _loop(self, loop: UOp, start: int, stop: int) -> None:
        tile, size, name = self._tiles[loop], int(loop.vmax) + 1, f"i{loop.arg[0]}"
        span, step = tile.copies * tile.lanes, int(tile.lanes > 1)
        if loop.dtype != dtypes.int32:
            raise NotVectorisable("a loop of 2**31 steps")
        if span == size:
            copies = [Affine((), copy * tile.lanes, step) for copy in range(tile.copies)]
            # The copies of a reduction share their accumulators, so they follow one another.
            for counters in [[copy] for copy in copies] if loop.arg[-1] is AxisType.REDUCE else [copies]:
                self._counters[loop] = counters
                self.statements(start, stop)
        else:
            self.code.write("#pragma clang loop vectorize(disable) interleave(disable) unroll(disable)")
            self.code.write(f"for (long next_{name} = 0; next_{name} < {size}; next_{name} += {span}) {{")
            self.code.scopes.append({})
            overlap = f" < {size - span} ? next_{name} : {size - span}" if size % span else ""
            self.code.write(f"long {name} = next_{name}{overlap};")
            self.code.bounds[name], self.code.divisors[name] = (0, size - span), math.gcd(size, span)
            self._counters[loop] = [Affine(((name, 1),), copy * tile.lanes, step) for copy in range(tile.copies)]
            self.statements(start, stop)
            self.code.scopes.pop()
            self.code.write("}")
        del self._counters[loop]

    def _places(self) -> list[_Place]:
        # The vector's copies vary fastest: each broadcast operand is then used up at once, and frees its register.
        loops = sorted(self._counters, key=lambda loop: self._tiles[loop].lanes)
        points = itertools.product(*(self._counters[loop] for loop in loops))
        return [dict(zip(loops, point, strict=True)) for point in points]

    def _sums_lanes(self, buffer: UOp) -> bool:
        """Whether the vector runs along an axis that this accumulator reduces."""
        updates = (node for node in self._program if node.op is Ops.AFTER and node.src[0] is buffer)
        loops = (loop for node in updates if node.src[1].op is Ops.STORE for loop in node.src[2:])
        return any(self._tiles[loop].lanes > 1 for loop in loops if loop in self._tiles)

    def _store(self, store: UOp, condition: UOp | None) -> None:
        index, source = store.src
        buffer = _buffer(index)
        if _space(buffer) is not AddrSpace.REG:
            for place in self._places():
                gate = truth(True) if condition is None else self.code.value(self._evaluate(condition, place))
                if gate.known is not False:
                    self._write_out(buffer, self._evaluate(index.src[1], place), self._evaluate(source, place), gate)
            return
        if condition is not None:
            raise NotVectorisable("a conditional reduction")
        if begins := _is_constant(source):
            is_vector = self._sums_lanes(buffer) or any(self._tiles[loop].lanes > 1 for loop in self._counters)
            self._accumulators[buffer] = _Accumulator(tuple(self._counters), {}, is_vector)
        accumulator = self._accumulator(buffer)
        if any(len(counters) > 1 and loop not in accumulator.loops for loop, counters in self._counters.items()):
            raise NotVectorisable("a tile inside a reduction")
        for place in self._places():
            value = (self.code.vector if accumulator.is_vector else self.code.value)(self._evaluate(source, place))
            point = tuple(place[loop] for loop in accumulator.loops)
            if begins:
                accumulator.names[point] = self.code.declare(
                    self.code.type_of(value.dtype, value.is_vector), value.text
                )
            else:
                self.code.write(f"{accumulator.names[point]} = {value.text};")

    def _accumulator(self, buffer: UOp) -> _Accumulator:
        if buffer not in self._accumulators:  # tinygrad may treat a maximum as one that never changes
            raise NotVectorisable("a reduction that does not begin with a constant")
        return self._accumulators[buffer]

    def _address(self, buffer: UOp, index: Operand, lane: int = 0) -> str:
        return f"({_name(buffer)} + {self.code.lane(index, lane)})"

    def _write_out(self, buffer: UOp, index: Operand, operand: Operand, gate: Value) -> None:
        def guard(lane: int) -> str:
            return "" if gate.known else f"if ({self.code.lane(gate, lane)}) "

        if isinstance(index, Affine) and index.step == 1 and element_of(buffer) != dtypes.bool and not gate.is_vector:
            vector_type = self.code.type_of(element_of(buffer), True)
            self.code.write(
                f"{guard(0)}*({vector_type} *){self._address(buffer, index)} = {self.code.vector(operand).text};"
            )
            return
        for lane in range(self.code.lanes if self.code.value(index).is_vector or gate.is_vector else 1):
            self.code.write(f"{guard(lane)}*{self._address(buffer, index, lane)} = {self.code.lane(operand, lane)};")

    def _read_accumulator(self, index: UOp, place: _Place) -> Value:
        buffer = _buffer(index)
        accumulator = self._accumulator(buffer)
        name = accumulator.names[tuple(place[loop] for loop in accumulator.loops)]
        is_vector = accumulator.is_vector
        if is_vector and index.src[0].src[1].op is not Ops.STORE and self._sums_lanes(buffer):
            parts = [f"{name}[{lane}]" for lane in range(self.code.lanes)]
            while len(parts) > 1:
                parts = [f"({parts[at]} + {parts[at + len(parts) // 2]})" for at in range(len(parts) // 2)]
            name, is_vector = parts[0], False
        # The value gets a new name, because expressions are shared by their text and the accumulator changes.
        return Value(
            self.code.declare(self.code.type_of(element_of(buffer), is_vector), name), element_of(buffer), is_vector
        )

    def _load(self, load: UOp, place: _Place) -> Operand:
        code, buffer = self.code, _buffer(load.src[0])
        if _space(buffer) is AddrSpace.REG:
            return self._read_accumulator(load.src[0], place)
        gate = code.value(self._evaluate(load.src[2], place)) if len(load.src) > 1 else truth(True)
        otherwise = self._evaluate(load.src[1], place) if len(load.src) > 1 else gate
        if gate.known is False:
            return otherwise
        index = self._evaluate(load.src[0].src[1], place)

        def element(lane: int) -> str:
            text = f"*{self._address(buffer, index, lane)}"
            return text if gate.known else f"{code.lane(gate, lane)} ? {text} : {code.lane(otherwise, lane)}"

        index_varies = bool(index.step) if isinstance(index, Affine) else index.is_vector
        if not (index_varies or gate.is_vector or (not gate.known and code.value(otherwise).is_vector)):
            return code.bind(element(0), load.dtype, False)
        if not (isinstance(index, Affine) and index.step == 1 and load.dtype != dtypes.bool):
            return code.from_lanes([element(lane) for lane in range(code.lanes)], load.dtype)
        vector_type = code.type_of(load.dtype, True)
        whole = f"*({vector_type} *){self._address(buffer, index)}"
        if gate.known:
            return code.bind(whole, load.dtype, True)
        if not gate.is_vector:
            return code.bind(f"{gate.text} ? {whole} : {code.vector(otherwise).text}", load.dtype, True)
        flags = [f"{gate.text}[{lane}]" for lane in range(code.lanes)]
        mixed = f"({vector_type}){{{', '.join(element(lane) for lane in range(code.lanes))}}}"
        text = f"({' & '.join(flags)}) ? {whole} : ({' | '.join(flags)}) ? {mixed} : {code.vector(otherwise).text}"
        return code.bind(text, load.dtype, True)

    def _evaluate(self, node: UOp, place: _Place) -> Operand:
        if node not in place:
            result = self._compute(node, place)
            if isinstance(result, Value) and result.dtype == dtypes.int32 and not result.is_vector:
                result = Affine(((self.code.share("long", result.text), 1),))
            place[node] = result
        return place[node]

    def _compute(self, node: UOp, place: _Place) -> Operand:
        if _is_constant(node):
            return _literal(node)
        if node.op is Ops.LOAD:
            return self._load(node, place)
        if node.op in (Ops.CAST, Ops.BITCAST):
            convert = self.code.cast if node.op is Ops.CAST else self.code.bitcast
            return convert(self._evaluate(node.src[0], place), node.dtype)
        if node.op not in GroupOp.ALU:
            raise NotVectorisable(node.op.name)
        if node.op is Ops.WHERE and (known := self.code.value(self._evaluate(node.src[0], place)).known) is not None:
            return self._evaluate(node.src[1 if known else 2], place)
        if node.op is Ops.ADD and node.dtype == dtypes.float32:
            for product, addend in (node.src, node.src[::-1]):
                if product.op is Ops.MUL and self._uses[product] == 1:
                    return self.code.multiply_add(*(self._evaluate(part, place) for part in (*product.src, addend)))
        return self.code.compute(node.op, node.dtype, [self._evaluate(source, place) for source in node.src])


def vector_source(program: Sequence[UOp], tiles: Mapping[int, LoopTile], renderer: Renderer) -> str:
    """C for a linearised scalar kernel, given the tile of each loop by its number. May raise NotVectorisable."""
    buffers = [node for node in program if node.op.name in ("PARAM", "DEFINE_VAR")]
    if any(buffer.op is not Ops.PARAM or _space(buffer) is not AddrSpace.GLOBAL for buffer in buffers):
        raise NotVectorisable("a symbolic size")
    writer = _Writer(program, tiles, renderer)
    writer.statements(0, len(program))
    arguments = ", ".join(f"{c_type(element_of(buffer))} *restrict {_name(buffer)}" for buffer in buffers)
    header = f"void {program[-1].arg.function_name}({arguments}) {{"
    return "\n".join([*writer.code.typedefs, header, *writer.code.lines, "}", ""])
