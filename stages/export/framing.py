"""Reads a container as a fork does. Our own writer and reader share their code, and would agree on another layout."""

import io
import pickle
from typing import Any

import numpy as np
from tinygrad import Device

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import containers, memory
from modelkiln_runtime.run import buffers

_WEIGHTS = [memory.PATTERN[:size] for size in (300, 7, 512)]  # most end between two aligned places
_TYPES = ("int32", "uint8", "float32")  # so that a count of values is not one of bytes
_MAGICS = {"oob": b"", "iq": b"IQEGPUOOB1", "arena": b""}


def check(container: str) -> None:
    if container not in _MAGICS:
        return
    counts = (len(each) // np.dtype(kind).itemsize for each, kind in zip(_WEIGHTS, _TYPES, strict=True))
    tensors = [buffers.empty((count,), kind, Device.DEFAULT) for count, kind in zip(counts, _TYPES, strict=True)]
    for tensor, content in zip(tensors, _WEIGHTS, strict=True):
        memory.write(memory.buffer_of(tensor), content)
    containers.dump(list(map(memory.buffer_of, tensors)), file := io.BytesIO(), container)
    file.seek(0)
    try:
        is_right = file.read(len(_MAGICS[container])) == _MAGICS[container] and _weights(file, container) == _WEIGHTS
    except Exception:  # a pickle that is misread can raise anything
        is_right = False
    if not is_right:
        raise KilnError(f"load: a fork would not find the weights in our {container} container. Please report it")


def _weights(file: io.BytesIO, container: str) -> list[bytes]:
    def sized() -> bytes:
        return file.read(int.from_bytes(file.read(8), "little", signed=True))

    class Loader(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> bytes:
            count, *dtype, offset = pid
            return arena[offset:][: count * (dtype[0].itemsize if dtype else 1)]

    opcodes = sized()
    arena = file.read() if container == "arena" else b""
    loaded = Loader(io.BytesIO(opcodes), buffers=map(bytearray, iter(sized, b""))).load()
    return [each if isinstance(each, bytes) else bytes(memory.read(each)) for each in loaded]
