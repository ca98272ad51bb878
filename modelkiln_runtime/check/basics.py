"""What a car needs of a tinygrad, and no model's validation is sure to try. Each check returns its problem, if any."""

import contextlib
import io
import itertools
import math
import mmap
import pickle
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import numpy as np
from tinygrad import Context, Device, Tensor, TinyJit, helpers

from ..errors import KilnError, first_line
from ..format import containers, memory
from ..format.camera import nv12_layout
from ..format.toolchain import Toolchain
from ..run import buffers, compatibility
from . import chain, sweep
from .drive import SEGMENT

# A compile mends this one under tinygrad 0.11, so a device's own tinygrad need not get it right.
_ONLY_WHERE_BUILT = {"LayerNormalization in float16", "LayerNormalization of steady values in float16"}
# A driving model's queues of images, features and desires. The last ends within a page.
_QUEUES = (("uint8", (5, 6, 128, 256)), ("float32", (96, 1, 512)), ("float32", (132, 1, 8)))
_FRAME_BYTES = nv12_layout(1928, 1208).size  # a camera maps its buffers, so they also begin at a page
_FRAME_SHAPES = (_FRAME_BYTES,), (1, 12, 128, 256)  # older forks wrap the pictures that they have warped
_NEW_TENSORS_IN_A_CAR = 9000  # frames; an hour's would take its processor too long
_DROPPED = 10  # one frame in so many follows a dropped one
_FRAMES, _BLOCK_BYTES = 4, 8192  # a view begins half way, where any driver allows one


def pruned_weights(device: str) -> str | None:
    """A twin's weights are all random. Trained ones may be zero for long stretches, or nearly equal to another's."""
    contents = [bytes(size) + memory.PATTERN + bytes((1 << 16) - size) for size in (0, 1 << 14, 1 << 15, 1 << 16)]
    contents.append(bytes(len(contents[0])))
    for container in ("plain", "oob"):
        containers.dump([memory.holding(device, each) for each in contents], file := io.BytesIO(), container)
        file.seek(0)
        used = [memory.holding(device, b"\xff" * len(each)) for each in contents * 2]
        del used  # so that the weights are loaded into memory that has been used
        if [bytes(memory.read(each)) for each in containers.load(file, container)] != contents:
            return "load: weights that are mostly zero come out of a pickle otherwise than they went in"
    return None


def memory_of_a_fork(device: str) -> str | None:
    """A fork makes its queues in memory that has been used, and one tensor for each of the camera's buffers."""
    ways: dict[str, Callable[..., Tensor]] = {
        "`Tensor.zeros`": lambda dtype, shape: Tensor.zeros(*shape, dtype=dtype, device=device).contiguous(),
        "an array of zeros": lambda dtype, shape: Tensor(np.zeros(shape, dtype), device=device),
    }
    for (way, make), (dtype, shape) in itertools.product(ways.items(), _QUEUES):
        Tensor(np.ones(shape, dtype), device=device).realize()
        if make(dtype, shape).realize().numpy().any():
            return f"history: a queue from {way} holds what was in its memory before"
    mapped = (np.frombuffer(mmap.mmap(-1, _FRAME_BYTES), np.uint8) for _ in range(2))
    for number, frame in enumerate([np.zeros(4, np.uint8), *mapped]):
        tensor = buffers.borrow(frame, "CPU").realize()
        frame[:] = np.resize(np.roll(np.arange(1, 256, dtype=np.uint8), number), frame.size)
        if not np.array_equal(tensor.numpy(), frame):
            return "replay: a tensor from `from_blob` does not follow the camera's buffer"
        del tensor  # the next one must not be given its memory
        if not np.array_equal(Tensor(frame, device=device).realize().numpy(), frame):
            return "replay: a tensor that is made from a camera's frame does not hold all of it"
    return None


def new_tensors_of_a_fork(device: str, frames: int = SEGMENT) -> str | None:
    """Older forks make an input anew for each frame, so it may have the address or the `id` of one that is gone.

    After a dropped frame a fork calls its warp twice, and reads only the second result.
    """
    for place in (device, "NPY"):  # the camera's frames, and the small inputs
        step = _loaded_jit(Tensor(np.zeros(4, np.float32), device=place).realize(), device)
        for frame in range(frames):
            picture = Tensor(np.full(4, frame, np.float32), device=place).realize()
            if frame % _DROPPED == _DROPPED - 1:
                step(picture=Tensor(np.zeros(4, np.float32), device=place).realize())
            if (step(picture=picture).numpy() != frame + 1).any():
                return (
                    f"replay: on frame {frame}, a JIT gives an earlier result, when a fork makes a new tensor for each"
                )
    return None


def _loaded_jit(example: Tensor, device: str) -> Any:
    """It adds 1 to its `picture`."""
    return chain.loaded_jit(lambda picture: (picture.to(device) + 1).realize(), picture=example)


def frames_of_a_fork(device: str) -> str | None:
    """A fork writes each frame over an earlier one, in a camera's buffer or in a block that it uploads."""
    for shape in _FRAME_SHAPES if buffers.shares_memory(device) else ():
        ring = [np.frombuffer(mmap.mmap(-1, math.prod(shape)), np.uint8) for _ in range(2)]
        pictures = [buffers.borrow(each.reshape(shape), device).realize() for each in ring]
        step = _loaded_jit(pictures[0], device)
        for number, turn in enumerate((0, 0, 1, 0, 1, 1), 1):
            ring[turn][:] = number
            if (step(picture=pictures[turn]).numpy() != number + 1).any():
                return "replay: a JIT does not follow the camera's buffer under a tensor from `from_blob`"
    return _uploads(device, _FRAMES, _BLOCK_BYTES) or _uploads(device, _FRAMES, 2 * _FRAME_BYTES)


def _uploads(device: str, frames: int, size: int) -> str | None:
    """The newest forks copy one block from the same host buffer for every frame, and pass views of it."""
    packed, block = np.zeros(size, np.uint8), memory.allocate(device, size)
    host, half = memory.buffer_of(Tensor(packed, device="NPY").realize()), size // 2
    part: Any = memory.view(block, half, half) if memory.has_views(device) else block
    for frame in range(frames):
        packed.view(np.uint32)[:] = frame + 1
        block.copy_from(host) if hasattr(block, "copy_from") else memory.write(block, packed)
        if (buffers.read_buffer(part, part.nbytes // 4, np.uint32) != frame + 1).any():
            return f"replay: after {frame} uploads of a fork's block of inputs, a view of it does not hold the newest"
    return None


def calls_of_a_fork(device: str) -> str | None:
    """A fork uses tinygrad's usual calls, and validation quicker ones. It may also load its model in another thread."""
    queue, other = (Tensor.zeros(1, 2, 2, dtype="float32", device=device).contiguous().realize() for _ in range(2))
    arrays = {"matrix": np.zeros((1, 2, 2), np.float32), "part": np.zeros(6, np.float32)[2:].reshape(1, 2, 2)}
    given = [("queue", queue), *((name, Tensor(each, device="NPY").realize()) for name, each in arrays.items())]
    pickled = pickle.dumps(Tensor(np.full((2, 2), 3, np.float32), device=device).realize())
    with ThreadPoolExecutor(1) as loader:
        loading = loader.submit(pickle.loads, pickled)
    weight: Tensor = pickle.loads(pickled) if loading.exception() else loading.result()  # a fork would see that error

    @TinyJit
    def step(queue: Tensor, matrix: Tensor, part: Tensor) -> Tensor:
        total = (queue + matrix.to(device) * weight - part.to(device)).contiguous().realize()
        queue.assign(total).realize()
        return total

    for frame in range(1, 5):
        arrays["matrix"][:], arrays["part"][:] = frame, 2 * frame
        given[1:] = given[:0:-1]
        if (step(**dict(given)).numpy() != sum(range(frame + 1))).any():
            return (
                "replay: `numpy` does not give a JIT's newest output, when a fork loads a weight in another thread, "
                "writes its inputs in place, and passes them in an order of its own"
            )
    return "history: two queues from `Tensor.zeros` share their memory" if other.numpy().any() else None


CHECKS: dict[str, Callable[[str], str | None]] = {
    "pruned weights": pruned_weights,
    "a fork's memory": memory_of_a_fork,
    "a fork's new tensors": new_tensors_of_a_fork,
    "a fork's calls": calls_of_a_fork,
    "a fork's frames": frames_of_a_fork,
}


def repeat(names: Collection[str], tools: Toolchain) -> tuple[list[str], str | None]:
    """Repeats these checks of a builder's, with many calls and uploads. Gives the problems, and why any are untried.

    They compile kernels, which a machine that only runs releases may be unable to do.
    """
    found: list[str | None] = []
    why = None
    try:
        with _compiling_for(tools):
            found.extend(_repeated(names, tools))
    except Exception as error:  # tinygrad raises anything
        why = first_line(error)
    return [f"tinygrad fails on this device: {problem}" for problem in found if problem], why


def can_compile(tools: Toolchain) -> bool:
    try:
        with _compiling_for(tools):
            return all((Tensor([1.0], device=device) + 1).tolist() for device in (tools.device, "CPU"))
    except Exception:  # tinygrad raises anything
        return False


@contextlib.contextmanager
def _compiling_for(tools: Toolchain) -> Iterator[None]:
    """New tensors ask for the default device. With no `DEV`, tinygrad would search for one, which can reset a GPU."""
    alone = {"PARALLEL": 0} if hasattr(helpers, "PARALLEL") else {}  # tinygrad's workers would not find our clang
    with mock.patch.object(type(Device), "DEFAULT", tools.device), Context(**alone):
        with contextlib.suppress(KilnError):  # without a clang, only the check of a camera's buffers cannot be made
            compatibility.open_device("CPU")
        yield


def _repeated(names: Collection[str], tools: Toolchain) -> Iterator[str | None]:
    yield from (check(tools.device) for name, check in CHECKS.items() if name in names)
    swept = [name for own in sweep.NAMES.values() for name in own if name in {*names} - _ONLY_WHERE_BUILT]
    found = sweep.problems(swept, tools.device) if swept else {}
    yield from found.values()
    if names:  # a release from before these checks names none
        yield chain.many_calls(tools)
        yield _uploads(tools.device, SEGMENT * chain.stride(tools), _BLOCK_BYTES)
        yield new_tensors_of_a_fork(tools.device, _NEW_TENSORS_IN_A_CAR) if tools.dev.fits_a_car else None
    if untried := [name for name in swept if name not in found]:
        raise KilnError(f"{untried[0]} ran where it was built, and does not run here")
