"""Reads a container as a fork does. Our own writer and reader share their code, and would agree on another layout."""

import io
import pickle
from typing import Any

from tinygrad import Device

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import containers, memory

_WEIGHTS = [memory.PATTERN[:size] for size in (300, 7, 512)]  # most end between two aligned places
_MAGICS = {"oob": b"", "iq": b"IQEGPUOOB1", "arena": b""}


def check(container: str) -> None:
    if container not in _MAGICS:
        return
    containers.dump([memory.holding(Device.DEFAULT, each) for each in _WEIGHTS], file := io.BytesIO(), container)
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
            return arena[pid[-1] :][: pid[0]]

    opcodes = sized()
    arena = file.read() if container == "arena" else b""
    loaded = Loader(io.BytesIO(opcodes), buffers=map(bytearray, iter(sized, b""))).load()
    return [each if isinstance(each, bytes) else bytes(memory.read(each)) for each in loaded]
