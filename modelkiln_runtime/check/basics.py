"""What a car needs of a tinygrad, and no model's validation is sure to try. Each check returns its problem, if any."""

import io
from collections.abc import Callable
from functools import partial

import numpy as np
from tinygrad import Tensor, TinyJit

from stages.toolchain import operators

from ..format import containers, memory
from ..run import buffers
from ..run.samples import Array

LARGE_VALUES = "large values"  # a target may switch these checks off, if its device has no other arithmetic to offer
_OPSET, _WIDTH = 20, 16
_TOLERANCE = 0.02  # of the value's size, plus as much of 1. It is there to let any rounding pass.
# These reach past where exp overflows or underflows, in float16 and in float32, and past where float16's square does.
_LARGEST = (3, 15, 60, 100, 200, 400)


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


_RIGHT: dict[str, Callable[[Array], Array]] = {
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Softmax": _softmax,
    "LayerNormalization": lambda x: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True),
}
# A twin that has one of these takes it past where float16's exp overflows, so they are tried only in float32.
_RIGHT_IN_FLOAT32: dict[str, Callable[[Array], Array]] = {
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Gelu": lambda x: x / 2 * (1 + np.tanh(0.8 * x + 0.036 * x**3)),
}
_EPSILON = 1e-3  # Keras's default, and a hundred times ONNX's
_QUEUES = {"uint8": (5, 6, 128, 256), "float32": (96, 1, 512)}  # those of a driving model's images and features


def large_values(dtype: str, device: str) -> str | None:
    """A rare scene may bring a trained network larger values than any sample does, or than its twin has."""
    row = np.linspace(-1, 1, _WIDTH)
    rows = np.array([largest * each for largest in _LARGEST for each in (row, row / 8 - 1)], dtype)
    x, ones = (Tensor(each, device=device).realize() for each in (rows, np.ones(_WIDTH, dtype)))
    for name, right_of in (_RIGHT | (_RIGHT_IN_FLOAT32 if dtype == "float32" else {})).items():
        if function := operators.function(name, "", _OPSET):
            result = function(x, ones, ones)[0] - 1 if name == "LayerNormalization" else function(x)
            found, right = result.numpy(), right_of(rows.astype(np.float64))
            for at in map(tuple, np.argwhere(~np.isclose(found, right, _TOLERANCE, _TOLERANCE))):
                return f"parity: at {rows[at]:.4g} in {dtype}, {name} gives {found[at]:.4g}, and not {right[at]:.4g}"
    return None


def faint_values(device: str) -> str | None:
    """A norm's epsilon shows only where its input hardly varies, as in a trained layer that has just woken."""
    row = np.linspace(-0.03, 0.03, _WIDTH, dtype="float32").reshape(1, 1, -1)
    x, one, zero, variance = (Tensor(np.array(each, "f4"), device=device) for each in (row, [1], [0], [row.var()]))
    norms = {"LayerNormalization": (), "InstanceNormalization": (), "BatchNormalization": (zero, variance)}
    for name, statistics in norms.items():
        if function := operators.function(name, "", _OPSET):
            result = function(x, one, zero, *statistics, epsilon=_EPSILON)
            found = (result[0] if isinstance(result, tuple) else result).numpy()
            if not np.allclose(found, row / np.sqrt(row.var() + _EPSILON), _TOLERANCE, _TOLERANCE):
                return f"parity: {name} does not use its `epsilon`"
    return None


def pruned_weights(device: str) -> str | None:
    """A twin's weights are all random. Trained ones may be zero for long stretches, or nearly equal to another's."""
    contents = [bytes(size) + memory.PATTERN + bytes((1 << 16) - size) for size in (0, 1 << 14, 1 << 15, 1 << 16)]
    for container in ("plain", "oob"):
        containers.dump([memory.holding(device, each) for each in contents], file := io.BytesIO(), container)
        file.seek(0)
        if [bytes(memory.read(each)) for each in containers.load(file, container)] != contents:
            return "load: weights that are mostly zero come out of a pickle otherwise than they went in"
    return None


def memory_of_a_fork(device: str) -> str | None:
    """A fork makes its queues in memory that has been used, and one tensor for each of the camera's buffers."""
    for dtype, shape in _QUEUES.items():
        Tensor(np.ones(shape, dtype), device=device).realize()
        if Tensor.zeros(*shape, dtype=dtype, device=device).contiguous().realize().numpy().any():
            return "history: a queue from `Tensor.zeros` holds what was in its memory before"
    tensor = buffers.borrow(frame := np.zeros(4, np.uint8), "CPU").realize()
    frame[:] = 1
    return None if tensor.numpy().all() else "replay: a tensor from `from_blob` does not follow the camera's buffer"


def calls_of_a_fork(device: str) -> str | None:
    """A fork makes its queues and reads its outputs by tinygrad's usual calls, and validation by quicker ones."""
    queue, other = (Tensor.zeros(4, dtype="float32", device=device).contiguous().realize() for _ in range(2))
    given = Tensor(host := np.zeros(4, np.float32), device="NPY").realize()

    @TinyJit
    def step(given: Tensor, queue: Tensor) -> Tensor:
        total = (queue + given.to(device)).contiguous().realize()
        queue.assign(total).realize()
        return total

    for frame in range(1, 5):
        host[:] = frame
        if (step(given, queue).numpy() != sum(range(frame + 1))).any():
            return "replay: `numpy` does not give a JIT's newest output, when a fork writes its input in place"
    return "history: two queues from `Tensor.zeros` share their memory" if other.numpy().any() else None


CHECKS: dict[str, Callable[[str], str | None]] = {
    f"{LARGE_VALUES} in float32": partial(large_values, "float32"),
    f"{LARGE_VALUES} in float16": partial(large_values, "float16"),
    "faint values": faint_values,
    "pruned weights": pruned_weights,
    "a fork's memory": memory_of_a_fork,
    "a fork's calls": calls_of_a_fork,
}
