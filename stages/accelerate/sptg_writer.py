"""Writes JITs down as plain data, in sunnypilot's container. modelkiln_runtime/fast/sptg.py reads it."""

import dataclasses
import hashlib
import json
import math
import pickle
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from tinygrad import Tensor, helpers
from tinygrad.device import Buffer
from tinygrad.engine import jit as tinygrad_jit
from tinygrad.uop.ops import UOp

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.fast import sptg
from modelkiln_runtime.fast.sptg import ALIGNMENT, LENGTH, MAGIC
from modelkiln_runtime.format import memory
from modelkiln_runtime.run import samples
from modelkiln_runtime.run.samples import Array
from modelkiln_runtime.run.unit import Unit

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


def calls_of(linear: UOp) -> Iterator[UOp]:
    """With each batch opened."""
    for call in linear.src:
        is_batch = call.src[0].op.name == "CUSTOM_FUNCTION" and call.src[0].arg == "graph"
        yield from calls_of(call.src[0].src[0]) if is_batch else [call]


def programs_of(jit: Any) -> dict[bytes, UOp]:
    """By their binaries."""
    works = (call.src[0] for call in calls_of(jit.captured._linear))
    return {work.to_elf().lib: work for work in works if work.op.name == "PROGRAM"}


class _Header:
    def __init__(self, blob: _Blob) -> None:
        self._blob = blob
        self._buffers: dict[Buffer, int] = {}
        self._inputs: dict[int, Json] = {}

    def of(self, jit: Any) -> Json:
        """Of a JIT that has not run since it was loaded: the buffers that have a content then need it."""
        result, names = jit.captured.ret, jit.captured.expected_names
        calls = list(map(self._call, calls_of(jit.captured._linear)))
        tensors = list(map(self._result, result if isinstance(result, tuple) else [] if result is None else [result]))
        inputs = [
            {"slot": slot, "name": names[slot] if slot < len(names) else None, **self._inputs[slot]}
            for slot in sorted(self._inputs)
        ]
        return {
            "input_names": names,
            "inputs": inputs,
            "buffers": list(map(self._buffer, self._buffers)),
            "calls": calls,
            "returns": {"kind": type(result).__name__, "tensors": tensors},
            "graph_batch_size": helpers.JIT_BATCH_SIZE.value if helpers.JIT.value < 2 else None,
            "check": None,
        }

    def _buffer(self, buffer: Buffer) -> Json:
        content = {"init": self._blob.add(memory.read(buffer))} if buffer.is_allocated() else {}
        return {"nbytes": buffer.nbytes, "device": buffer.device, "dtype": repr(buffer.dtype), **content}

    def _argument(self, node: UOp) -> Json:
        if node.op.name == "PARAM":
            self._inputs[node.arg.slot] = {"dtype": repr(node.dtype), "numel": node.max_numel(), "device": node.device}
            return {"input": node.arg.slot}
        if any(each.op.name == "PARAM" for each in node.toposort()):
            raise _refusal("a kernel takes a part of an argument. Build with another tinygrad")
        view: Any = node.buffer
        number = self._buffers.setdefault(view.base, len(self._buffers))
        return {"buffer": number, "offset": view.offset, "nbytes": view.nbytes, "dtype": repr(node.dtype)}

    def _result(self, tensor: Tensor) -> Json:
        node = tensor.uop
        while node.op.name == "RESHAPE":
            node = node.src[0]
        return self._argument(node) | {"shape": tensor.shape}

    def _call(self, call: UOp) -> Json:
        work = call.src[0]
        if work.op.name == "COPY":
            return {"kind": "copy", "args": list(map(self._argument, call.src[1:]))}
        if work.op.name != "PROGRAM":
            raise _refusal(
                "this tinygrad has turned its calls into a device's commands. Set HCQ2=0 in the target's `env`"
            )
        elf, info = work.to_elf(), work.arg
        if info.vars:
            raise _refusal("a kernel runs on several cores. Remove NUM_CPU_THREADS from the target's `env`")
        # Under NOLOCALS a group need not divide the work, which the container cannot say. Any group gives one result.
        items = [round(groups * size) for groups, size in zip(info.global_size, info.local_size, strict=True)]
        group = list(map(math.gcd, items, info.local_size))
        return {
            "kind": "program",
            "name": elf.name,
            "lib": self._blob.add(bytes(elf.lib)),
            "target": dataclasses.asdict(elf.target),
            "signature": [
                [name, info.globals.index(slot), repr(dtype), list(map(int, shape))]
                for name, slot, dtype, shape in elf.signature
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
            headers[key] = _Header(blob).of(unit.jit)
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
    if not hasattr(UOp, "to_elf") or not hasattr(tinygrad_jit, "graph_split_rewrite"):
        raise _refusal("it is written from the JITs of a tinygrad of August 2026, such as 0.14.0. Give the target one")


def load_for_emulator(file: BinaryIO, jits: list[Any]) -> Any:
    return sptg.load(file, {binary: program for jit in jits for binary, program in programs_of(jit).items()})
