"""What a car needs of a tinygrad, and no model's validation is sure to try. Each check returns its problem, if any."""

from collections.abc import Callable
from functools import partial

import numpy as np
from tinygrad import Tensor, TinyJit

from modelkiln_runtime.run.samples import Array
from stages.toolchain import operators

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


def large_values(dtype: str, device: str) -> str | None:
    """A rare scene may bring a trained network larger values than any sample does, or than its twin has."""
    row = np.linspace(-1, 1, _WIDTH)
    rows = np.array([largest * each for largest in _LARGEST for each in (row, row / 8 - 1)], dtype)
    x, ones = (Tensor(each, device=device).realize() for each in (rows, np.ones(_WIDTH, dtype)))
    for name, right_of in _RIGHT.items():
        if function := operators.function(name, "", _OPSET):
            result = function(x, ones, ones)[0] - 1 if name == "LayerNormalization" else function(x)
            found, right = result.numpy(), right_of(rows.astype(np.float64))
            for at in map(tuple, np.argwhere(~np.isclose(found, right, _TOLERANCE, _TOLERANCE))):
                return f"parity: at {rows[at]:.4g} in {dtype}, {name} gives {found[at]:.4g}, and not {right[at]:.4g}"
    return None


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
    "a fork's calls": calls_of_a_fork,
}
