"""Reads sunnypilot's container, which lists each JIT's calls and buffers as plain data. docs/forks.md has its layout.

As the fork does, this puts a JIT together again from the kernels' binaries.
"""

import dataclasses
import inspect
import io
import json
import pickle
import struct
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from tinygrad import Tensor, dtypes, helpers
from tinygrad.engine import jit
from tinygrad.uop import ops
from tinygrad.uop.ops import Ops, UOp

from ..errors import ReleaseError
from ..format import containers, memory, weights
from . import compiling

MAGIC, LENGTH, ALIGNMENT = containers.SPTG_MAGIC, struct.Struct("<Q"), 256
_BUILTINS = ("slice", "tuple", "list", "dict", "set", "frozenset", "complex")
_CHECK_TOLERANCE = 1e-3  # the fork's


class _Extras(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module != "builtins" or name not in _BUILTINS:
            raise ReleaseError(f"its extras name {module}.{name}, which the fork refuses")
        return super().find_class(module, name)


class _Blob:
    def __init__(self, file: BinaryIO, start: int) -> None:
        self.file, self.start = file, start

    def __getitem__(self, span: list[int]) -> bytes:
        self.file.seek(self.start + span[0])
        if span[0] % ALIGNMENT or len(data := self.file.read(span[1] - span[0])) != span[1] - span[0]:
            raise ReleaseError(f"it has no bytes {span[0]} to {span[1]}. It is truncated or damaged: build it again")
        return data

    def array(self, stored: Mapping[str, Any]) -> Any:
        return np.frombuffer(self[stored["data"]], stored["dtype"]).reshape(stored["shape"]).copy()


def load(file: BinaryIO, programs: Mapping[bytes, UOp] | None = None, reads_back: bool = False) -> dict[Any, Any]:
    """An emulator cannot run a binary, so it needs the `programs` from which they were compiled."""
    origin = file.tell()
    if file.read(len(MAGIC)) != MAGIC:
        raise ReleaseError(f"it does not begin with {MAGIC.decode()}")
    index = json.loads(file.read(LENGTH.unpack(file.read(LENGTH.size))[0]))
    start = file.tell() + -(file.tell() - origin) % ALIGNMENT
    content: dict[Any, Any] = _Extras(io.BytesIO(_Blob(file, start)[index["extras"]])).load()
    for part in index["parts"]:
        key = tuple(part["key"]) if isinstance(part["key"], list) else part["key"]
        content[key] = Rebuilt(part["header"], _Blob(file, start + part["blob"][0]), programs or {}, reads_back)
    return content


def _dtype(text: str) -> Any:
    return getattr(dtypes, text.removeprefix("dtypes."))


def _made(kind: Any, **fields: Any) -> Any:
    """Makes a dataclass of tinygrad's from those of the fields that it has in this tree."""
    return kind(**{field.name: fields[field.name] for field in dataclasses.fields(kind) if field.name in fields})


def _allocated(device: str, size: int, dtype: Any) -> Any:
    """A node with memory of its own, for `size` values."""
    (node := UOp.new_buffer(device, size, dtype)).buffer.ensure_allocated()
    return node


def _parameter(slot: int, dtype: Any, shape: tuple[int, ...], name: str | None) -> Any:
    node = UOp.param(slot, dtype, shape, name=name)
    if node.op is Ops.PARAM:
        return node
    # After 0.14.0 a parameter is flat, and only a texture has more than one side.
    return node.base.replace(arg=dataclasses.replace(node.base.arg, image=shape[:2]))


class Rebuilt:
    """Is called as the TinyJit was."""

    def __init__(self, header: Mapping[str, Any], blob: _Blob, programs: Mapping[bytes, UOp], reads_back: bool) -> None:
        self._inputs = {each["slot"]: each for each in header["inputs"]}
        self._buffers = []
        for each in header["buffers"]:
            dtype = _dtype(each["dtype"])
            self._buffers.append(node := _allocated(each["device"], each["nbytes"] // dtype.itemsize, dtype))
            if "init" in each:
                memory.write(node.buffer, content := blob[each["init"]])
                if reads_back:
                    weights.check_held(node.buffer, zlib.crc32(content))
        linear = self._compiled(
            UOp(Ops.LINEAR, src=tuple(self._call(each, blob, programs) for each in header["calls"]))
        )
        if header["graph_batch_size"] is not None and hasattr(jit, "graph_split_rewrite"):
            linear = jit.graph_split_rewrite(linear, header["graph_batch_size"])
        tensors = [Tensor(self._node(each)).reshape(each["shape"]) for each in header["returns"]["tensors"]]
        results = {"NoneType": None, "Tensor": next(iter(tensors), None), "tuple": tuple(tensors)}
        result, names = results[header["returns"]["kind"]], header["input_names"]
        is_newest = "var_vals" in inspect.signature(jit.CapturedJit).parameters  # it also lists the buffers it holds
        fields: Any = (result, linear, (), names, [], {}) if is_newest else (result, linear, names, [])
        self.captured: Any = jit.CapturedJit(*fields)
        if check := header.get("check"):
            self(
                **{name: Tensor(blob.array(each), device=device).realize() for (name,), each, device in check["inputs"]}
            )
            for tensor, expected in zip(tensors, map(blob.array, check["outputs"]), strict=True):
                if not np.allclose(tensor.numpy(), expected, _CHECK_TOLERANCE, _CHECK_TOLERANCE, equal_nan=True):
                    raise ReleaseError("its own check gives other outputs than it holds: build it again")

    def __call__(self, *by_position: Any, **by_keyword: Any) -> Any:
        inputs, values, names, _ = jit._prepare_jit_inputs(by_position, by_keyword)
        if names != self.captured.expected_names:
            raise ReleaseError(f"it takes {self.captured.expected_names}, not {names}")
        return self.captured(inputs, values)

    def _compiled(self, linear: UOp) -> Any:
        """Under HCQ2 this packs the calls into commands. Some trees then need buffers like the inputs to look at."""
        compile_linear = compiling.entry_points().compile_linear
        if not {"input_uops", "cache"} <= inspect.signature(compile_linear).parameters.keys():
            return compile_linear(linear, beam=0)
        inputs = [self._inputs.get(slot, self._inputs[max(self._inputs)]) for slot in range(max(self._inputs) + 1)]
        stand_ins = [_allocated(each["device"], each["numel"], _dtype(each["dtype"])) for each in inputs]
        return compile_linear(linear, beam=0, input_uops=tuple(stand_ins), cache=False)

    def _node(self, argument: Mapping[str, Any]) -> Any:
        """A part of a buffer stays a view of that buffer's node, or tinygrad could not tell which calls must wait."""
        if "input" in argument:
            own = self._inputs[argument["input"]]
            return UOp.param(own["slot"], _dtype(own["dtype"]), (own["numel"],), own["device"])
        whole, dtype = self._buffers[argument["buffer"]], _dtype(argument["dtype"])
        start, end, size = argument["offset"], argument["offset"] + argument["nbytes"], whole.dtype.itemsize
        if start % size or end % size:
            whole, size = whole.bitcast(dtypes.uint8), 1
        return whole.shrink(((start // size, end // size),)).bitcast(dtype)

    def _call(self, call: Mapping[str, Any], blob: _Blob, programs: Mapping[bytes, UOp]) -> Any:
        arguments = list(map(self._node, call["args"]))
        if call["kind"] == "copy":
            to, source = arguments
            return (
                to.store_call(source)
                if hasattr(to, "store_call")
                else source.copy_to_device(to.device).call(to, source)
            )
        parameters = tuple(
            _parameter(call["globals"][place], _dtype(dtype), tuple(shape), name)
            for name, place, dtype, shape in call["signature"]
        )
        lists = {key: tuple(call[key]) for key in ("global_size", "local_size", "globals", "outs", "ins")}
        target = _made(helpers.Target, **call["target"])
        info = _made(ops.ProgramInfo, name=call["name"], params=parameters, target=target, **lists)
        if (known := programs.get(binary := blob[call["lib"]])) is not None:
            return known.replace(arg=info).call(*arguments)
        sources = (
            UOp(Ops.SINK, arg=ops.KernelInfo(call["name"])),
            UOp(Ops.LINEAR, src=parameters),
            UOp(Ops.SOURCE, arg=""),
        )
        return UOp(Ops.PROGRAM, src=(*sources, UOp(Ops.BINARY, arg=binary)), arg=info).call(*arguments)
