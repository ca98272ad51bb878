"""Reads sunnypilot's container, which lists each JIT's calls and buffers as plain data. docs/forks.md has its layout.

As the fork does, this puts a JIT together again from the kernels' binaries.
"""

import io
import json
import pickle
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from tinygrad import Tensor, dtypes, helpers
from tinygrad.device import Buffer
from tinygrad.engine import jit
from tinygrad.uop import ops
from tinygrad.uop.ops import Ops, UOp

from ..errors import ReleaseError
from ..format import memory

MAGIC, LENGTH, ALIGNMENT = b"SPTGPLN1", struct.Struct("<Q"), 256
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


def load(file: BinaryIO, programs: Mapping[bytes, UOp] | None = None) -> dict[Any, Any]:
    """An emulator cannot run a binary, so it needs the `programs` from which they were compiled."""
    origin = file.tell()
    if file.read(len(MAGIC)) != MAGIC:
        raise ReleaseError(f"it does not begin with {MAGIC.decode()}")
    index = json.loads(file.read(LENGTH.unpack(file.read(LENGTH.size))[0]))
    start = file.tell() + -(file.tell() - origin) % ALIGNMENT
    content: dict[Any, Any] = _Extras(io.BytesIO(_Blob(file, start)[index["extras"]])).load()
    for part in index["parts"]:
        key = tuple(part["key"]) if isinstance(part["key"], list) else part["key"]
        content[key] = Rebuilt(part["header"], _Blob(file, start + part["blob"][0]), programs or {})
    return content


def _dtype(text: str) -> Any:
    return getattr(dtypes, text.removeprefix("dtypes."))


class Rebuilt:
    """Is called as the TinyJit was."""

    def __init__(self, header: Mapping[str, Any], blob: _Blob, programs: Mapping[bytes, UOp]) -> None:
        self._inputs = {each["slot"]: each for each in header["inputs"]}
        self._buffers = [memory.allocate(each["device"], each["nbytes"]) for each in header["buffers"]]
        for buffer, each in zip(self._buffers, header["buffers"], strict=True):
            if "init" in each:
                memory.write(buffer, blob[each["init"]])
        self._nodes: dict[tuple[Any, ...], UOp] = {}
        linear = UOp(Ops.LINEAR, src=tuple(self._call(call, blob, programs) for call in header["calls"]))
        if header["graph_batch_size"] is not None:
            linear = jit.graph_split_rewrite(linear, header["graph_batch_size"])
        tensors = [Tensor(self._node(each)).reshape(each["shape"]) for each in header["returns"]["tensors"]]
        result = {"NoneType": None, "Tensor": next(iter(tensors), None), "tuple": tuple(tensors)}
        self.captured: Any = jit.CapturedJit(result[header["returns"]["kind"]], linear, header["input_names"], [])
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

    def _node(self, argument: Mapping[str, Any]) -> UOp:
        if "input" in argument:
            own = self._inputs[argument["input"]]
            node: UOp = UOp.param(own["slot"], _dtype(own["dtype"]), (own["numel"],), own["device"])
            return node
        if (place := tuple(argument[key] for key in ("buffer", "offset", "nbytes", "dtype"))) not in self._nodes:
            dtype = _dtype(argument["dtype"])
            view: Buffer = self._buffers[argument["buffer"]].view(
                argument["nbytes"] // dtype.itemsize, dtype, argument["offset"]
            )
            self._nodes[place] = UOp.from_buffer(view.ensure_allocated())
        return self._nodes[place]

    def _call(self, call: Mapping[str, Any], blob: _Blob, programs: Mapping[bytes, UOp]) -> UOp:
        arguments = list(map(self._node, call["args"]))
        if call["kind"] == "copy":
            copy: UOp = arguments[1].copy_to_device(str(arguments[0].device))
            return copy.call(*arguments)
        lists = {key: tuple(call[key]) for key in ("global_size", "local_size", "globals", "outs", "ins")}
        info = ops.ProgramInfo(call["name"], target=helpers.Target(**call["target"]), **lists)
        if (known := programs.get(binary := blob[call["lib"]])) is not None:
            return known.replace(arg=info).call(*arguments)
        parameters = tuple(
            UOp.param(call["globals"][place], _dtype(dtype), tuple(shape), name=name)
            for name, place, dtype, shape in call["signature"]
        )
        sources = (
            UOp(Ops.SINK, arg=ops.KernelInfo(call["name"])),
            UOp(Ops.LINEAR, src=parameters),
            UOp(Ops.SOURCE, arg=""),
        )
        return UOp(Ops.PROGRAM, src=(*sources, UOp(Ops.BINARY, arg=binary)), arg=info).call(*arguments)
