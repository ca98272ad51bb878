"""Reads a container as a fork does. Our own writer and reader share their code, and would agree on another layout."""

import io
import json
import pickle
from typing import Any

import numpy as np
from tinygrad import Device

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import containers, memory
from modelkiln_runtime.format.thneed_file import Image, KernelLaunch, Memory, Queue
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


def check_thneed(data: bytes, replayed: Queue) -> None:
    """Holds the queue that validation replays against the one that openpilot's C++ loader would find."""
    ports = [[(port.id, port.size) for port in side] for side in (replayed.inputs, replayed.outputs)]
    try:
        is_right = _thneed(io.BytesIO(data)) == (replayed.objects, replayed.programs, list(replayed.launches), ports)
    except (LookupError, ValueError, TypeError):
        is_right = False
    if not is_right:
        raise KilnError("load: openpilot would read our thneed file otherwise than we do. Please report it")


def _thneed(file: io.BytesIO) -> tuple[Any, ...]:
    def raw(text: str) -> bytes:
        return text.encode("latin-1")

    header = json.loads(file.read(int.from_bytes(file.read(4), "little")).decode("latin-1"))
    objects, launches = {}, []
    for each in header["objects"]:
        is_image = each["arg_type"] == "image2d_t"
        image = Image(each["width"], each["height"], each["row_pitch"], each["float32"]) if is_image else None
        size = image.height * image.row_pitch if image else each["size"]  # the loader insists on that
        objects[raw(each["id"])] = Memory(size, image, file.read(each["size"]) if each["needs_load"] else None)
    programs = header["programs"] | {each["name"]: file.read(each["length"]) for each in header["binaries"]}
    for each in header["kernels"]:
        items, group = (tuple(each[f"{kind}_work_size"][: each["work_dim"]]) for kind in ("global", "local"))
        arguments = (raw(each["args"][at])[: each["args_size"][at]] for at in range(each["num_args"]))
        launches.append(KernelLaunch(each["name"], items, group, tuple(arguments)))
    ports = [[(raw(each["buffer_id"]), each["size"]) for each in header[side]] for side in ("inputs", "outputs")]
    return objects, programs, launches, ports
