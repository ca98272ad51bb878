"""Emulates a GPU kernel on the host: C for the same instructions, launch sizes, textures and tensor cores.

A compiled program carries those instructions, so the emulator needs nothing but the pickle. The threads of a work group
wait for each other only at barriers and tensor core instructions. The code between two such points becomes one loop
over the threads. A value that a later loop needs is spilled to an array, which has an element for each thread.
"""

import math
from collections.abc import Sequence

from tinygrad.dtype import AddrSpace
from tinygrad.uop import Ops
from tinygrad.uop.ops import UOp

from stages.emulate import scalars, tensor_cores

_PRELUDE = "#define VECTOR(T, N) __typeof__(T __attribute__((ext_vector_type(N))))"
_SYNC_POINTS = (Ops.BARRIER, Ops.WMMA)
_NO_CODE = (Ops.NOOP, Ops.GROUP, Ops.SINK, Ops.CONST)


def _group_instructions(uops: Sequence[UOp]) -> set[UOp]:
    """Finds what a whole group runs together: the points at which it synchronises, and the loops around them."""
    shared: set[UOp] = set()
    blocks: list[UOp] = []
    for uop in uops:
        if uop.op in (Ops.RANGE, Ops.IF):
            blocks.append(uop)
        elif uop.op in (Ops.END, Ops.ENDIF):
            if blocks.pop() in shared:
                shared.add(uop)
        elif uop.op in _SYNC_POINTS:
            shared.update(blocks, [uop])
    return shared


def _is_literal(uop: UOp) -> bool:
    return uop.op is Ops.CAST and uop.src[0].op is Ops.CONST


class _Emulation:
    def __init__(self, local_size: Sequence[int]) -> None:
        self.local_size = local_size
        self.threads = math.prod(local_size)
        self.lines: list[str] = []
        self.declarations: list[str] = []
        self.kernel_names: dict[UOp, str] = {}  # these C names are valid in the whole kernel
        self.loop_names: dict[UOp, str] = {}  # these are valid only in the open loop over threads
        self.definitions: dict[UOp, tuple[int, str]] = {}  # the line that defines each value, and its name there
        self.in_thread_loop = False

    def name(self, uop: UOp) -> str:
        if uop in self.loop_names:
            return self.loop_names[uop]
        if uop in self.kernel_names:
            return self.kernel_names[uop]
        if uop.op is Ops.AFTER:
            return self.name(uop.src[0])
        if _is_literal(uop):
            return scalars.literal(uop.src[0].val, uop.dtype)
        if scalars.is_address(uop):
            return scalars.address(uop, self.name)
        line, variable = self.definitions[uop]
        self.lines[line] += f" {self.spill(uop)} = {variable};"
        return self.kernel_names[uop]

    def spill(self, uop: UOp) -> str:
        kept = f"kept{len(self.declarations)}"
        self.declarations.append(f"{scalars.value_type(uop)} {kept}[{self.threads}];")
        self.kernel_names[uop] = f"{kept}[thread]"
        return self.kernel_names[uop]

    def declare(self, memory: UOp) -> None:
        array = f"memory{len(self.declarations)}"
        private = memory.addrspace is AddrSpace.REG
        shape = f"[{self.threads if private else 1}][{memory.max_numel()}]"
        self.declarations.append(f"_Alignas(64) {scalars.element_type(memory.dtype)} {array}{shape};")
        self.kernel_names[memory] = f"{array}[{'thread' if private else 0}]"

    def declare_index(self, special: UOp) -> None:
        kind, axis = special.arg[0], int(special.arg[-1])
        size = self.local_size[axis]
        local = f"(thread / {math.prod(self.local_size[:axis])}u % {size}u)"
        identity = {"g": f"group{axis}", "l": local, "i": f"(group{axis} * {size} + {local})"}[kind]
        self.kernel_names[special] = f"((int){identity})"

    def loop(self, uop: UOp, names: dict[UOp, str]) -> str:
        counter = names[uop] = f"loop{len(self.lines)}"
        return f"for ({scalars.value_type(uop)} {counter} = 0; {counter} < {self.name(uop.src[0])}; {counter}++) {{"

    def end_thread_loop(self) -> None:
        if self.in_thread_loop:
            self.lines.append("}")
        self.in_thread_loop = False
        self.loop_names.clear()

    def add_for_group(self, uop: UOp) -> None:
        self.end_thread_loop()
        if uop.op is Ops.WMMA:
            operands = [self.name(source) for source in uop.src]
            self.lines.append(tensor_cores.multiply(uop, operands, self.spill(uop), self.threads))
        elif uop.op is Ops.RANGE and _is_literal(uop.src[0]):
            self.lines.append(self.loop(uop, self.kernel_names))
        elif uop.op is Ops.END:
            self.lines.append("}")
        elif uop.op is not Ops.BARRIER:
            raise scalars.unsupported("a barrier that only some threads may reach")

    def add_for_each_thread(self, uop: UOp) -> None:
        if not self.in_thread_loop:
            self.in_thread_loop = True
            self.lines.append(f"for (unsigned thread = 0; thread < {self.threads}; thread++) {{")
        if uop.op is Ops.RANGE:
            self.lines.append(self.loop(uop, self.loop_names))
        elif uop.op is Ops.IF:
            self.lines.append(f"if ({self.name(uop.src[0])}) {{")
        elif uop.op in (Ops.END, Ops.ENDIF):
            self.lines.append("}")
        elif uop.op is Ops.STORE:
            self.lines.append(scalars.store(uop, self.name))
        else:
            variable = f"value{len(self.lines)}"
            self.lines.append(f"{scalars.value_type(uop)} {variable} = {scalars.expression(uop, self.name)};")
            self.loop_names[uop], self.definitions[uop] = variable, (len(self.lines) - 1, variable)

    def add(self, uop: UOp, shared: bool) -> None:
        if uop.op is Ops.PARAM:
            self.kernel_names[uop] = f"argument{uop.arg.slot}"
        elif uop.op is Ops.BUFFER:
            self.declare(uop)
        elif uop.op is Ops.SPECIAL:
            self.declare_index(uop)
        elif shared:
            self.add_for_group(uop)
        elif uop.op in (Ops.STORE, Ops.IF, Ops.END, Ops.ENDIF) or not _is_inlined(uop):
            self.add_for_each_thread(uop)


def _is_inlined(uop: UOp) -> bool:
    """Whether an instruction needs no statement, because it is written out wherever it is used."""
    if uop.op in _NO_CODE or uop.op is Ops.AFTER or (uop.op is Ops.STACK and not uop.src):
        return True
    return _is_literal(uop) or scalars.is_address(uop)


def _parameter(uop: UOp) -> str:
    pointer = "*restrict " if scalars.is_address(uop) else ""
    return f"{scalars.element_type(uop.dtype)} {pointer}argument{uop.arg.slot}"


def emulator_source(program: UOp) -> str:
    """A C function that takes the number of groups along three axes, then the program's buffers, then its variables."""
    uops = program.src[1].src
    emulator, shared = _Emulation(program.arg.local_size), _group_instructions(uops)
    for uop in uops:
        emulator.add(uop, uop in shared)
    emulator.end_thread_loop()
    buffers = {uop.arg.slot: uop for uop in uops if uop.op is Ops.PARAM}
    parameters = [*(buffers[slot] for slot in program.arg.globals), *program.arg.vars]
    return "\n".join(
        [
            _PRELUDE,
            f"void emulator(int groups0, int groups1, int groups2, {', '.join(map(_parameter, parameters))}) {{",
            *(f"for (int group{axis} = 0; group{axis} < groups{axis}; group{axis}++)" for axis in (2, 1, 0)),
            "{",
            *emulator.declarations,
            *emulator.lines,
            "}}",
        ]
    )
