"""Moves tinygrad's buffers between a device and a container's file, without ever holding them all on the host."""

import contextlib
import functools
import inspect
import pickle
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from tinygrad.device import Buffer, BufferSpec, Device

from ..errors import KilnError, ReleaseError
from . import memory
from .memory import CONTENT

_ALIGNMENT = 256
_WINDOW_BYTES = 8 << 20


def pickle_out_of_band(
    value: Any, opcodes: BinaryIO, base: type[pickle.Pickler], protocol: int
) -> list[Buffer | memoryview]:
    """Returns what must follow the opcodes, in order.

    A Buffer's own reduction copies its content, and the pickler's memo keeps every copy to the end. So an empty twin
    is reduced instead, with a token where the content goes.
    """
    tokens: dict[int, tuple[pickle.PickleBuffer, Buffer]] = {}
    deferred: list[Buffer | memoryview] = []
    inherited = _hook(base, "reducer_override", NotImplemented)

    class Deferring(base):  # type: ignore[valid-type,misc]
        def reducer_override(self, item: Any) -> Any:
            has_content = isinstance(item, Buffer) and item.base is item and item.is_allocated()
            if not has_content or item.device == "NPY" or not _content_can_wait(item.device):
                return inherited(self, item)
            twin = memory.empty_like(item)
            if (reduction := inherited(self, twin)) is NotImplemented:
                reduction = twin.__reduce_ex__(protocol)
            token = pickle.PickleBuffer(bytearray(1))
            tokens[id(token)] = token, item
            return _with_content(reduction, token)

    def defer(buffer: pickle.PickleBuffer) -> None:
        deferred.append(tokens[id(buffer)][1] if id(buffer) in tokens else buffer.raw())

    Deferring(opcodes, protocol, buffer_callback=defer).dump(value)
    return deferred


def _with_content(reduction: Any, content: pickle.PickleBuffer) -> tuple[Any, ...]:
    constructor, arguments, *rest = reduction
    return constructor, (*arguments[:CONTENT], content, *arguments[CONTENT + 1 :]), *rest


@memory.probe
def _content_can_wait(device: str) -> bool:
    twin = memory.empty_like(memory.allocate(device, len(memory.PATTERN)))
    content = pickle.PickleBuffer(bytearray(memory.PATTERN))
    constructor, arguments = _with_content(twin.__reduce_ex__(5), content)
    return memory.read(constructor(*arguments)) == memory.PATTERN


class ReleasingUnpickler(pickle.Unpickler):
    """Frees each buffer's host copy once it is on the device. The memo would keep them all."""

    def __init__(self, file: BinaryIO, buffers: Iterator[Any], make: Callable[..., Buffer] | None = None) -> None:
        super().__init__(file, buffers=buffers)
        self._make = functools.partial(_upload_and_release, make or Buffer)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._make if found is Buffer else found


def _upload_and_release(make: Callable[..., Buffer], *arguments: Any) -> Buffer:
    buffer = make(*arguments)
    for content in arguments[CONTENT : CONTENT + 1]:
        if isinstance(content, pickle.PickleBuffer):
            content.release()
        elif isinstance(content, bytearray):  # from within the pickle
            with contextlib.suppress(BufferError):  # the device still reads it
                content.clear()
    return buffer


def pickle_for_arena(
    value: Any, opcodes: BinaryIO, base: type[pickle.Pickler], protocol: int
) -> list[tuple[int, Buffer]]:
    """Returns the buffers that make up the blob, each after its offset. Loaders pass an id to `Buffer.view`."""
    placed: dict[int, tuple[int, Buffer]] = {}
    end = 0
    inherited = _hook(base, "persistent_id", None)

    class Placing(base):  # type: ignore[valid-type,misc]
        def persistent_id(self, item: Any) -> Any:
            nonlocal end
            if not isinstance(item, Buffer) or not _fits_arena(item):
                return inherited(self, item)
            if id(item.base) not in placed:
                offset = end + -end % _ALIGNMENT
                placed[id(item.base)], end = (offset, item.base), offset + item.base.nbytes
            return memory.view_arguments(item, placed[id(item.base)][0] + item.offset)

    Placing(opcodes, protocol).dump(value)
    if placed and not memory.has_views(Device.DEFAULT):
        raise KilnError(f"the arena container needs buffer views, which {Device.DEFAULT} lacks: use oob")
    return list(placed.values())


class ArenaUnpickler(pickle.Unpickler):
    """Uploads the `size` bytes that are left of `blob` to the device, and makes each buffer a view of them."""

    def __init__(self, opcodes: BinaryIO, blob: BinaryIO, size: int, device: str | None) -> None:
        super().__init__(opcodes)
        self._blob, self._size, self._device = blob, size, device
        self._arena: Buffer | None = None
        self._views: dict[Any, Buffer] = {}

    def persistent_load(self, pid: Any) -> Buffer:
        if pid not in self._views:
            count, *dtype, offset = pid
            if not 0 <= offset <= offset + count * (dtype[0].itemsize if dtype else 1) <= self._size:
                raise ReleaseError(
                    f"a buffer lies outside its {self._size} bytes of weights. "
                    "It is truncated or damaged: copy or build it again"
                )
            if self._arena is None:
                self._arena = _upload(self._blob, self._size, self._device or Device.DEFAULT)
            self._views[pid] = self._arena.view(*pid).ensure_allocated()
        return self._views[pid]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(_node_on_its_device, found) if name == "UOp" else found


def _node_on_its_device(kind: Callable[..., Any], *arguments: Any) -> Any:
    """An arena's ids name no device. Under the wrong default, kernels would get another device's addresses."""
    node = kind(*arguments)
    buffer = getattr(arguments[-1], "buffer", None) if type(arguments[-1]).__name__ == "ParamArg" else arguments[-1]
    if isinstance(buffer, Buffer) and buffer.device != node.device:
        raise ReleaseError(f"it was built for {node.device}, and the default device is {buffer.device}: set DEV")
    return node


def write(buffer: Buffer, file: BinaryIO) -> None:
    for window in _windows(buffer):
        file.write(memory.read(window))


def _upload(file: Any, size: int, device: str) -> Buffer:
    if not memory.has_views(device):
        raise ReleaseError(f"the device is {device}, which has no buffer views: set DEV")
    arena = memory.allocate(device, size, BufferSpec(nolru=True))
    for window in _windows(arena):
        if file.readinto(data := bytearray(window.nbytes)) != window.nbytes:
            raise ReleaseError("it shrank while it was being read: try again")
        memory.write(window, data)
    return arena


def _hook(base: type[pickle.Pickler], name: str, default: Any) -> Callable[[Any, Any], Any]:
    """Not `super()`: the C pickler's `persistent_id` is a slot that leads back to the subclass."""
    hook = getattr(base, name, None)
    return hook if inspect.isfunction(hook) else lambda _pickler, _item: default


def _windows(buffer: Buffer) -> Iterator[Buffer]:
    if buffer.nbytes <= _WINDOW_BYTES or not _is_ordinary(buffer) or not memory.has_views(buffer.device):
        yield buffer
        return
    for offset in range(0, buffer.nbytes, _WINDOW_BYTES):
        yield memory.view(buffer, min(_WINDOW_BYTES, buffer.nbytes - offset), offset)


def _fits_arena(buffer: Buffer) -> bool:
    """The others are pickled as usual, which every arena loader reads too: scratch memory so stays out of the file."""
    whole = buffer.base
    return buffer.device == Device.DEFAULT and whole.is_allocated() and buffer.nbytes > 0 and _is_ordinary(whole)


def _is_ordinary(buffer: Buffer) -> bool:
    """Not a texture, nor memory with special mapping: a view cannot stand for those."""
    return buffer.options in (None, BufferSpec(), BufferSpec(nolru=True))
