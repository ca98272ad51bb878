"""Writes JITs down as plain data, in sunnypilot's container. modelkiln_runtime/fast/sptg.py reads it."""

import dataclasses
import hashlib
import json
import math
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, BinaryIO

from tinygrad import Tensor, helpers, renderer
from tinygrad.device import Buffer
from tinygrad.dtype import DType
from tinygrad.uop.ops import UOp

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.fast import sptg
from modelkiln_runtime.fast.sptg import ALIGNMENT, LENGTH, MAGIC
from modelkiln_runtime.format import memory
from modelkiln_runtime.run import samples
from modelkiln_runtime.run.samples import Array
from modelkiln_runtime.run.unit import Unit
from stages.accelerate import patches
from stages.accelerate.jit_calls import COPIES, calls_of, linear_of, submission_of

Json = dict[str, Any]


def _refusal(why: str) -> KilnError:
    return KilnError(f"the sptg container cannot hold this JIT: {why}, or use `container: oob`")


class _Blob:
    """Equal contents are stored once."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self._spans: dict[bytes, list[int]] = {}

    def add(self, data: bytes | memoryview) -> list[int]:
        if (digest := hashlib.sha256(data).digest()) not in self._spans:
            self.file.write(bytes(-self.file.tell() % ALIGNMENT))
            self._spans[digest] = [start := self.file.tell(), start + self.file.write(data)]
        return self._spans[digest]

    def add_array(self, array: Array) -> Json:
        return {"data": self.add(array.tobytes()), "dtype": array.dtype.str, "shape": array.shape}


@contextmanager
def keeping_calls() -> Iterator[None]:
    """Meanwhile, a JIT whose calls are packed into a device's commands keeps the calls too, as sunnypilot has it do.

    They become the tag of the node that lists the commands. tinygrad pickles a tag, and does nothing else with it.
    """

    def pack(original: Callable[..., Any], calls: UOp, *arguments: Any, **options: Any) -> Any:
        return original(calls, *arguments, **options).replace(tag=calls)

    def lower(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with patches.PACK_CALLS.wrapped(pack):
            return original(*arguments, **options)

    with patches.LOWER_JIT.wrapped(lower) if patches.PACK_CALLS.exists() else nullcontext():
        yield


def plain_calls(jit: Any) -> list[UOp]:
    linear = linear_of(jit)
    calls = list(calls_of(linear.tag if isinstance(linear.tag, UOp) else linear))
    if any(map(submission_of, calls)):
        raise _refusal("its calls were packed into a device's commands, and not kept. Build with another tinygrad")
    return calls


def binary_of(program: Any) -> Any:
    """tinygrad's `TinyELF`, which has a kernel's binary, name, target and signature."""
    return program.to_elf() if hasattr(program, "to_elf") else vars(renderer)["TinyELF"].from_program(program)


def parameters_of(program: Any) -> list[Any]:
    return getattr(program, "kernel_params", None) or [each for each in program.src[1].src if each.op.name == "PARAM"]


def results_of(jit: Any) -> list[Tensor]:
    result = jit.captured.ret
    return list(result) if isinstance(result, tuple) else [] if result is None else [result]


def unshaped(tensor: Tensor) -> UOp:
    node = tensor.uop
    while node.op.name == "RESHAPE":
        node = node.src[0]
    return node


class Views:
    """Finds the memory that a JIT's nodes stand for."""

    def __init__(self, jit: Any) -> None:
        self._jit = jit
        self._scratch: dict[UOp, UOp] = {}

    def of(self, node: UOp) -> tuple[Any, DType]:
        """Returns a Buffer, which may be a view, and the type of the whole buffer's values."""
        whole = node
        while whole.op.name not in ("PARAM", "BUFFER", "EXTERN", "ALLOC"):
            whole = whole.src[0]
        if whole.op.name == "PARAM":
            raise _refusal("a kernel takes a part of an argument. Build with another tinygrad")
        return node.substitute({whole: self._storage(whole)}, walk=True).buffer, whole.dtype

    def _storage(self, whole: UOp) -> UOp:
        """In the newest trees the calls name no buffer. They number those that the JIT holds, and ask for scratch."""
        if whole.op.name == "EXTERN":
            held: UOp = self._jit.captured._externs[whole.arg.slot - len(self._jit.captured.expected_input_info)]
            return held
        if whole.op.name == "ALLOC" and whole not in self._scratch:
            self._scratch[whole] = UOp.new_buffer(str(whole.device), whole.max_numel(), whole.dtype)
        return self._scratch.get(whole, whole)


class _Header:
    """Describes a JIT that has not run since it was loaded, so the buffers that have a content need it."""

    def __init__(self, jit: Any, blob: _Blob) -> None:
        self._jit, self._blob, self._views = jit, blob, Views(jit)
        self._buffers: dict[Buffer, tuple[int, DType]] = {}  # the number of each, and the type of its values
        self._inputs: dict[int, Json] = {}

    def described(self) -> Json:
        result, names = self._jit.captured.ret, self._jit.captured.expected_names
        calls = list(map(self._call, plain_calls(self._jit)))
        tensors = [self._argument(unshaped(each)) | {"shape": each.shape} for each in results_of(self._jit)]
        inputs = [
            {"slot": slot, "name": names[slot] if slot < len(names) else None, **self._inputs[slot]}
            for slot in sorted(self._inputs)
        ]
        has_batches = hasattr(helpers, "JIT_BATCH_SIZE") and helpers.JIT.value < 2
        return {
            "input_names": names,
            "inputs": inputs,
            "buffers": [self._buffer(buffer, dtype) for buffer, (_, dtype) in self._buffers.items()],
            "calls": calls,
            "returns": {"kind": type(result).__name__, "tensors": tensors},
            "graph_batch_size": helpers.JIT_BATCH_SIZE.value if has_batches else None,
            "check": None,
        }

    def _buffer(self, buffer: Buffer, dtype: DType) -> Json:
        content = {"init": self._blob.add(memory.read(buffer))} if buffer.is_allocated() else {}
        return {"nbytes": buffer.nbytes, "device": buffer.device, "dtype": repr(dtype), **content}

    def _argument(self, node: UOp) -> Json:
        if node.op.name == "PARAM":
            self._inputs[node.arg.slot] = {"dtype": repr(node.dtype), "numel": node.max_numel(), "device": node.device}
            return {"input": node.arg.slot}
        view, dtype = self._views.of(node)
        number, _ = self._buffers.setdefault(view.base, (len(self._buffers), dtype))
        return {"buffer": number, "offset": view.offset, "nbytes": view.nbytes, "dtype": repr(node.dtype)}

    def _call(self, call: UOp) -> Json:
        work = call.src[0]
        if work.op.name in COPIES:
            return {"kind": "copy", "args": list(map(self._argument, call.src[1:]))}
        if work.op.name != "PROGRAM":
            raise _refusal(f"it has a call of {work.op.name}, which is no kernel or copy. Build with another tinygrad")
        elf, info, parameters = binary_of(work), work.arg, parameters_of(work)
        if getattr(info, "vars", ()) or any(each.arg.slot not in info.globals for each in parameters):
            raise _refusal(
                "a kernel takes a number, as on several cores. Remove NUM_CPU_THREADS from the target's `env`"
            )
        # Under NOLOCALS a group need not divide the work, which the container cannot say. Any group gives one result.
        items = [round(groups * size) for groups, size in zip(info.global_size, info.local_size, strict=True)]
        group = list(map(math.gcd, items, info.local_size))
        return {
            "kind": "program",
            "name": elf.name,
            "lib": self._blob.add(bytes(elf.lib)),
            "target": dataclasses.asdict(elf.target),
            "signature": [
                [name, info.globals.index(parameter.arg.slot), repr(dtype), list(map(int, shape))]
                for parameter, (name, _, dtype, shape) in zip(parameters, elf.signature, strict=True)
            ],
            "global_size": [count // size for count, size in zip(items, group, strict=True)],
            "local_size": group,
            **{key: getattr(info, key) for key in ("globals", "outs", "ins")},
            "args": list(map(self._argument, call.src[1:])),
        }


def _check(unit: Unit, blob: _Blob) -> Json:
    """A call that the fork repeats as it loads, and so finds a tinygrad that runs these binaries wrongly."""
    inputs = samples.sample(unit.signature)
    outputs = unit.run(inputs)
    return {
        "inputs": [[[name], blob.add_array(value), unit.slots[name].tensor.device] for name, value in inputs.items()],
        "outputs": list(map(blob.add_array, outputs.values())),
        "output_container": None,
    }


def dump(units: Mapping[Any, Unit], extras: Mapping[Any, Any], file: BinaryIO, is_emulated: bool) -> None:
    """Only a step gets a check, and only where the device's own numbers are known.

    Nor does one with aliased states: a batch learns at its first call which of its kernels must wait for which.
    """
    with tempfile.TemporaryFile() as spool:
        blob, headers = _Blob(spool), {}
        for key, unit in units.items():
            headers[key] = _Header(unit.jit, blob).described()
            convention = unit.signature.convention
            if unit.signature.kind == "step" and not is_emulated and not (convention and convention.successors):
                headers[key]["check"] = _check(unit, blob)
        span = blob.add(pickle.dumps(dict(extras), protocol=4))
        parts = [{"key": key, "blob": [0, spool.tell()], "header": header} for key, header in headers.items()]
        index = json.dumps({"parts": parts, "extras": span}).encode()
        head = MAGIC + LENGTH.pack(len(index)) + index
        file.write(head + bytes(-len(head) % ALIGNMENT))
        spool.seek(0)
        shutil.copyfileobj(spool, file)


def look() -> None:
    if not hasattr(UOp, "to_elf") and not hasattr(renderer, "TinyELF"):
        raise _refusal("that takes a tinygrad of August 2026 or later, such as 0.14.0. Give the target one")


def load_for_emulator(file: BinaryIO, jits: list[Any]) -> Any:
    works = (call.src[0] for jit in jits for call in plain_calls(jit))
    return sptg.load(file, {binary_of(work).lib: work for work in works if work.op.name == "PROGRAM"})
