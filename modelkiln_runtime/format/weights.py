"""Moves tinygrad's buffers between a device and a container's file, without ever holding them all on the host."""

import contextlib
import functools
import inspect
import io
import pickle
import zlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, BinaryIO

from tinygrad.device import Buffer, Device
from tinygrad.dtype import DType

from .. import optional
from ..errors import KilnError, ReleaseError, WrongValues
from . import memory

_ALIGNMENT = 256
_WINDOW_BYTES = 8 << 20


@optional.way("streamed weights")
def _streaming(device: str) -> ModuleType:
    from ..fast import streaming

    streaming.check(device)
    return streaming


def pickle_out_of_band(
    value: Any, opcodes: BinaryIO, base: type[pickle.Pickler], protocol: int
) -> list[Buffer | memoryview]:
    """Returns what must follow the opcodes, in order.

    A Buffer's own reduction copies its content, and the pickler's memo keeps every copy to the end. So an empty twin
    is reduced instead, with a token where the content goes. That needs fast/.
    """
    tokens: dict[int, tuple[pickle.PickleBuffer, Buffer]] = {}
    deferred: list[Buffer | memoryview] = []
    inherited = _hook(base, "reducer_override", NotImplemented)

    class Deferring(base):  # type: ignore[valid-type,misc]
        def reducer_override(self, item: Any) -> Any:
            streaming = _streaming(item.device) if isinstance(item, Buffer) and item.device != "NPY" else None
            if not streaming or not streaming.has_content(item):
                return inherited(self, item)
            twin = streaming.empty_like(item)
            if (reduction := inherited(self, twin)) is NotImplemented:
                reduction = twin.__reduce_ex__(protocol)
            token = pickle.PickleBuffer(bytearray(1))
            tokens[id(token)] = token, item
            return streaming.with_content(reduction, token)

    def defer(buffer: pickle.PickleBuffer) -> None:
        deferred.append(tokens[id(buffer)][1] if id(buffer) in tokens else buffer.raw())

    Deferring(opcodes, protocol, buffer_callback=defer).dump(value)
    return deferred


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
    if isinstance(content := memory.content_among(arguments), pickle.PickleBuffer):
        content.release()
    elif isinstance(content, bytearray):  # it came from within the pickle
        with contextlib.suppress(BufferError):  # the device still reads it
            content.clear()
    return buffer


def reading_back(*arguments: Any) -> Buffer:
    """Makes a pickle's Buffer, and checks that the device holds its content."""
    content = memory.content_among(arguments)
    checksum = None if content is None else zlib.crc32(content)  # tinygrad may release the content
    buffer = Buffer(*arguments)
    if checksum is not None:
        check_held(buffer, checksum)
    return buffer


def check_held(buffer: Buffer, checksum: int) -> None:
    if zlib.crc32(memory.read(buffer)) != checksum:
        raise WrongValues(f"load: {buffer.device} does not hold {buffer.nbytes:,} bytes of weights as uploaded")


def pickle_for_arena(
    value: Any, opcodes: BinaryIO, base: type[pickle.Pickler], protocol: int
) -> list[tuple[int, Buffer]]:
    """Returns the buffers that make up the blob, each after its offset. Loaders pass an id to `Buffer.view`.

    Other buffers are pickled as usual, which every arena loader reads too. So scratch memory stays out of the file.
    """
    extent_of = streaming.extent_of if (streaming := _streaming(Device.DEFAULT)) else _extents_without_views(value)
    placed: dict[int, tuple[int, Buffer]] = {}
    end = 0
    inherited = _hook(base, "persistent_id", None)

    class Placing(base):  # type: ignore[valid-type,misc]
        def persistent_id(self, item: Any) -> Any:
            nonlocal end
            is_candidate = isinstance(item, Buffer) and item.device == Device.DEFAULT and item.nbytes > 0
            if not is_candidate or not (extent := extent_of(item)):
                return inherited(self, item)
            whole, within = extent
            if id(whole) not in placed:
                offset = end + -end % _ALIGNMENT
                placed[id(whole)], end = (offset, whole), offset + whole.nbytes
            return memory.view_arguments(item, placed[id(whole)][0] + within)

    Placing(opcodes, protocol).dump(value)
    if placed and not memory.has_views(Device.DEFAULT):
        raise KilnError(f"the arena container needs buffer views, which {Device.DEFAULT} lacks: use oob")
    return list(placed.values())


def _extents_without_views(value: Any) -> Callable[[Buffer], tuple[Buffer, int] | None]:
    """Does without fast/, by looking at what each Buffer is pickled as.

    That does not say where a view lies, so views stay out of the arena, and so do the buffers that they are views of.
    """
    plain: dict[int, Buffer] = {}
    viewed: set[int] = set()

    class Surveying(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if not isinstance(item, Buffer):
                return None
            if item.device == Device.DEFAULT:
                arguments: Any = item.__reduce_ex__(5)[1]
                content, simple = memory.content_among(arguments), (str, int, DType, type(None))
                others = [each for each in arguments if each is not content and not isinstance(each, simple)]
                viewed.update(map(id, others))
                if content is not None and not others:  # any other argument is a view's base, or special options
                    plain[id(item)] = item
            return id(item)

    Surveying(io.BytesIO(), 5).dump(value)
    return lambda buffer: (buffer, 0) if id(buffer) in plain and id(buffer) not in viewed else None


class ArenaUnpickler(pickle.Unpickler):
    """Uploads the `size` bytes that are left of `blob` to the device, and makes each buffer a view of them."""

    def __init__(self, opcodes: BinaryIO, blob: BinaryIO, size: int, device: str | None, reads_back: bool) -> None:
        super().__init__(opcodes)
        self._blob, self._size, self._device, self._reads_back = blob, size, device, reads_back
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
                self._arena = _upload(self._blob, self._size, self._device or Device.DEFAULT, self._reads_back)
            self._views[pid] = self._arena.view(*pid).ensure_allocated()
        return self._views[pid]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(_node_on_its_device, found) if name == "UOp" else found


def _node_on_its_device(kind: Callable[..., Any], *arguments: Any) -> Any:
    """An arena's ids name no device. Under the wrong default, kernels would get another device's addresses."""
    node = kind(*arguments)
    last = arguments[-1]  # a buffer's node ends with the Buffer, or in the newest trees with a record that holds it
    buffer = last if isinstance(last, (Buffer, type(node))) else getattr(last, "buffer", None)
    if isinstance(buffer, Buffer) and buffer.device != node.device:
        raise ReleaseError(f"it was built for {node.device}, and the default device is {buffer.device}: set DEV")
    return node


def write(buffer: Buffer, file: BinaryIO) -> None:
    for window in _windows(buffer):
        file.write(memory.read(window))


def _upload(file: Any, size: int, device: str, reads_back: bool) -> Buffer:
    if not memory.has_views(device):
        raise ReleaseError(f"the device is {device}, which has no buffer views: set DEV")
    arena = memory.allocate(device, size, **({"options": fast.UNPOOLED} if (fast := _streaming(device)) else {}))
    for window in [arena] if reads_back else _windows(arena):  # what is checked is a fork's one large copy
        if file.readinto(data := bytearray(window.nbytes)) != window.nbytes:
            raise ReleaseError("it shrank while it was being read: try again")
        memory.write(window, data)
        if reads_back:
            check_held(window, zlib.crc32(data))
    return arena


def _hook(base: type[pickle.Pickler], name: str, default: Any) -> Callable[[Any, Any], Any]:
    """`super()` would not do: the C pickler's `persistent_id` is a slot that leads back to the subclass."""
    hook = getattr(base, name, None)
    return hook if inspect.isfunction(hook) else lambda _pickler, _item: default


def _windows(buffer: Buffer) -> Iterator[Buffer]:
    streaming = _streaming(buffer.device)  # without it, only ordinary buffers come here
    is_ordinary = not streaming or streaming.is_ordinary(buffer)
    if buffer.nbytes <= _WINDOW_BYTES or not is_ordinary or not memory.has_views(buffer.device):
        yield buffer
        return
    for offset in range(0, buffer.nbytes, _WINDOW_BYTES):
        yield memory.view(buffer, min(_WINDOW_BYTES, buffer.nbytes - offset), offset)
