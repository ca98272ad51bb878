"""The bytes of a .thneed file: an OpenCL kernel queue, with its programs and its weights.

A little-endian uint32 length, that much JSON in Latin-1, the contents of the objects that have any, the binaries.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, TypeVar

from ..errors import ReleaseError

VERSION = 1
ID_SIZE = 8
NULL_ID = bytes(ID_SIZE)  # no object, unless one has this id: tinygrad's own writer counts from 0
PITCH_MULTIPLE = 64

T = TypeVar("T")


@dataclass(frozen=True)
class Image:
    """Four channels, of float32 or else float16."""

    width: int
    height: int
    row_pitch: int
    float32: bool


@dataclass(frozen=True)
class Memory:
    size: int
    image: Image | None = None
    contents: bytes | None = None


@dataclass(frozen=True)
class KernelLaunch:
    name: str
    global_size: tuple[int, ...]  # in work items
    local_size: tuple[int, ...]
    arguments: tuple[bytes, ...]  # each an object's id, or a shorter scalar


@dataclass(frozen=True)
class Port:
    """An input or an output. Files from other writers give no dtype or shape, and name no output."""

    name: str
    id: bytes
    size: int
    dtype: str | None = None
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Queue:
    objects: dict[bytes, Memory]
    programs: dict[str, str | bytes]  # a source or a binary
    launches: tuple[KernelLaunch, ...]
    inputs: tuple[Port, ...]  # openpilot binds these by position, last to first
    outputs: tuple[Port, ...]  # and reads only the last of these


def _describe_object(object_id: bytes, memory: Memory) -> dict[str, Any]:
    kind = {"arg_type": "image2d_t", **vars(memory.image)} if memory.image else {"arg_type": "float*"}
    return {"id": object_id.decode("latin-1"), "size": memory.size, "needs_load": memory.contents is not None, **kind}


def _describe_launch(launch: KernelLaunch) -> dict[str, Any]:
    return {
        "name": launch.name,
        "work_dim": len(launch.global_size),
        "global_work_size": launch.global_size,
        "local_work_size": launch.local_size,
        "num_args": len(launch.arguments),
        "args": [argument.decode("latin-1") for argument in launch.arguments],
        "args_size": [len(argument) for argument in launch.arguments],
    }


def _describe_port(port: Port) -> dict[str, Any]:
    fields = {"name": port.name, "size": port.size, "dtype": port.dtype, "shape": port.shape}
    return {"buffer_id": port.id.decode("latin-1"), **fields}


def encode(queue: Queue) -> bytes:
    binaries = {name: program for name, program in queue.programs.items() if isinstance(program, bytes)}
    header = {
        "version": VERSION,
        "objects": [_describe_object(*item) for item in queue.objects.items()],
        "binaries": [{"name": name, "length": len(binary)} for name, binary in binaries.items()],
        "programs": {name: source for name, source in queue.programs.items() if name not in binaries},
        "kernels": [_describe_launch(launch) for launch in queue.launches],
        "inputs": [_describe_port(port) for port in queue.inputs],
        "outputs": [_describe_port(port) for port in queue.outputs],
    }
    # The C++ loader would read an escape in an id as UTF-8, so only what Latin-1 lacks is escaped.
    unescaped = json.dumps(header, ensure_ascii=False)
    text = re.sub(r"[^\x00-\xff]", lambda letter: json.dumps(letter[0])[1:-1], unescaped).encode("latin-1")
    contents = [memory.contents for memory in queue.objects.values() if memory.contents is not None]
    return b"".join([len(text).to_bytes(4, "little"), text, *contents, *binaries.values()])


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _field(entry: Any, key: str, kind: type[T]) -> T:
    _require(isinstance(entry, dict) and type(entry.get(key)) is kind, f"'{key}' is missing or of the wrong type")
    value: T = entry[key]
    _require(not isinstance(value, int) or kind is bool or 0 < value < 2**40, f"'{key}' is {value}")
    return value


def _items(entry: Any, key: str, kind: type[T]) -> tuple[T, ...]:
    return tuple(_field({key: item}, key, kind) for item in _field(entry, key, list))


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.rest = memoryview(data)
        self.objects: dict[bytes, Memory] = {}
        self.programs: dict[str, str | bytes] = {}

    def take(self, size: int) -> bytes:
        _require(size <= len(self.rest), "it is cut short")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return bytes(taken)

    def add_object(self, entry: Any) -> None:
        object_id, size = _field(entry, "id", str).encode("latin-1"), _field(entry, "size", int)
        _require(len(object_id) == ID_SIZE and object_id not in self.objects, "an object has a bad id")
        kind, image = _field(entry, "arg_type", str), None
        _require(kind in ("float*", "image2d_t") and not entry.get("buffer_id"), "an object is of an unknown kind")
        if kind == "image2d_t":
            width, height, pitch = (_field(entry, key, int) for key in ("width", "height", "row_pitch"))
            image = Image(width, height, pitch, _field(entry, "float32", bool))
            fits = width * (16 if image.float32 else 8) <= pitch and pitch * height <= size
            _require(fits and pitch % PITCH_MULTIPLE == 0, "an image's rows do not fit its size")
        self.objects[object_id] = Memory(size, image, self.take(size) if _field(entry, "needs_load", bool) else None)

    def launch(self, entry: Any) -> KernelLaunch:
        name, axes = _field(entry, "name", str), _field(entry, "work_dim", int)
        _require(name in self.programs, f"kernel {name!r} has no program")
        sizes = [_items(entry, key, int)[:axes] for key in ("global_work_size", "local_work_size")]
        _require(axes <= 3 and all(len(size) == axes for size in sizes), f"kernel {name!r} has bad work sizes")
        arguments = tuple(argument.encode("latin-1") for argument in _items(entry, "args", str))
        counted = len(arguments) == _field(entry, "num_args", int)
        sized = tuple(map(len, arguments)) == _items(entry, "args_size", int)
        known = all(len(argument) < ID_SIZE or argument in (NULL_ID, *self.objects) for argument in arguments)
        _require(counted and sized and known, f"kernel {name!r} has bad arguments")
        return KernelLaunch(name, sizes[0], sizes[1], arguments)

    def port(self, entry: Any) -> Port:
        name, size = _field(entry, "name", str), _field(entry, "size", int)
        object_id = _field(entry, "buffer_id", str).encode("latin-1")
        memory = self.objects.get(object_id)
        _require(memory and not memory.image and size <= memory.size, f"{name!r} has no buffer of its size")
        if entry.get("dtype") is None:
            return Port(name, object_id, size)
        return Port(name, object_id, size, _field(entry, "dtype", str), _items(entry, "shape", int))

    def queue(self) -> Queue:
        header = json.loads(self.take(int.from_bytes(self.take(4), "little")).decode("latin-1"))
        objects = _items(header, "objects", dict)
        _require(header.get("version", VERSION) == VERSION, f"its format is not version {VERSION}")
        for entry in objects:
            self.add_object(entry)
        sources = _field(header, "programs", dict)
        self.programs = {name: _field(sources, name, str) for name in sources}
        for entry in _items(header, "binaries", dict):
            self.programs[_field(entry, "name", str)] = self.take(_field(entry, "length", int))
        _require(not self.rest, f"{len(self.rest)} bytes follow its end")
        launches = tuple(map(self.launch, _items(header, "kernels", dict)))
        inputs = tuple(map(self.port, _items(header, "inputs", dict)))
        unnamed = enumerate(_items(header, "outputs", dict))
        outputs = tuple(self.port({"name": f"outputs{index or ''}", **entry}) for index, entry in unnamed)
        _require(launches and outputs, "it computes nothing")
        return Queue(self.objects, self.programs, launches, inputs, outputs)


def damaged(where: object, fault: object) -> ReleaseError:
    return ReleaseError(f"{where} is not a sound thneed file: {fault}. Download or export it again.")


def decode(data: bytes, where: object) -> Queue:
    try:
        return _Reader(data).queue()
    except (ValueError, RecursionError) as fault:
        raise damaged(where, fault) from None
