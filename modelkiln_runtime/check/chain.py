"""A chain of tiny kernels, which is quick enough to be called as often as a car calls its model."""

import gc
import pickle
from collections.abc import Callable
from typing import Any

from tinygrad import Tensor, TinyJit

from ..collector import no_collections
from ..format.interface import TensorSpec
from ..format.signature import HOST, Argument, Signature
from ..format.toolchain import Toolchain
from ..run import samples
from ..run.unit import Unit
from .drive import SEGMENT
from .replay import replay_problem

SIGNATURE = Signature("network", {"x": Argument((4,), "int32", HOST, 1 << 16)}, {"y": TensorSpec((4,), "int32")})
_STRIDE, _STRIDE_FOR_A_CAR = 7, 56


def function(device: str, length: int) -> Callable[[Tensor], Tensor]:
    """Each launch needs the one before, so none can be lost unseen."""

    def step(x: Tensor) -> Tensor:
        x = x.to(device)
        for _ in range(length):
            x = ((x * 5 + 3) & 0xFFFFFF).contiguous().realize()
        return x

    return step


def loaded_jit(step: Callable[..., Tensor], **examples: Tensor) -> Any:
    """A JIT of `step` that has come out of a pickle, as a car's has."""
    jit = TinyJit(step)
    for _ in range(2):
        jit(**examples).numpy()
    pickled = pickle.dumps(jit)
    del jit  # an older tinygrad would let the two share their buffers
    gc.collect()
    return pickle.loads(pickled)


def stride(tools: Toolchain) -> int:
    """How often one kernel is called for each frame of a segment. For a car that makes an hour's calls, past 2**16."""
    return _STRIDE_FOR_A_CAR if tools.dev.fits_a_car else _STRIDE


def many_calls(tools: Toolchain) -> str | None:
    """The builder made these calls on an emulator, or on a device whose driver may be another."""
    example = Tensor(samples.sample(SIGNATURE)["x"], device="NPY")
    unit = Unit(loaded_jit(function(tools.device, 1), x=example), SIGNATURE, tools)
    with no_collections():
        problem = replay_problem(unit, SEGMENT, stride(tools))
    return problem and f"replay: with one small kernel, {problem}"
