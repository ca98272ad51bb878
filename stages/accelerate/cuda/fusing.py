"""Calls a network with our kernels in place of tinygrad's, wherever we have one."""

import math
from collections.abc import Callable, Mapping

import numpy as np
from tinygrad import Tensor
from tinygrad.uop.ops import Ops

from modelkiln_runtime.errors import KilnError
from stages.accelerate import patches
from stages.accelerate.cuda import program
from stages.accelerate.cuda.groups import grouped
from stages.accelerate.cuda.kernel import Gpu, Kernel
from stages.accelerate.cuda.memory import Memory
from stages.accelerate.cuda.tape import Tape

Tensors = Mapping[str, Tensor]


def look() -> None:
    if not hasattr(Ops, "PARAM") or not hasattr(Tensor, "custom_kernel"):
        raise patches.Missing("this tinygrad takes no finished programs, as those from February 2026 on do")
    patches.OPERATORS.current  # noqa: B018


def check(device: str, gpu: Gpu) -> None:
    """Raises an exception unless the GPU runs our kernels. On Hopper, this product uses its own instructions."""
    left, right = np.random.default_rng(0).integers(-1, 2, (2, 1000, 1000)).astype(np.float32)

    def network(inputs: Tensors) -> Tensors:
        return {"product": patches.OPERATORS.current["MatMul"](*inputs.values())}

    inputs = {"left": Tensor(left.astype(np.float16)), "right": Tensor(right.astype(np.float16))}
    if not np.array_equal(fused(network, inputs, device, gpu)["product"].numpy(), left @ right):
        raise KilnError("a product gave wrong values")


def fused(network: Callable[[Tensors], Tensors], inputs: Tensors, device: str, gpu: Gpu) -> dict[str, Tensor]:
    """Gives the outputs of `network`, which must compute them with tinygrad's table of ONNX operators alone."""
    tape = Tape()
    with tape.recording(patches.OPERATORS.current):
        outputs = {name: tape.value_of(tensor) for name, tensor in network(inputs).items()}
    for value in outputs.values():
        value.is_output = True
    groups, taken = grouped(tape.calls)

    def replayed(launch: Callable[[Kernel], Tensor]) -> Memory:
        memory = Memory(set(map(tape.value_of, inputs.values())), taken, device, gpu, launch)
        for call in tape.calls:
            if group := groups.get(call):
                kernel = Kernel(gpu, group.result.type, math.prod(group.result.shape), group.chain(memory))
                group.layer.write(kernel, memory)
                memory.compute(group.result, group.places[group.result], kernel)
            elif call not in taken:
                memory.leave_to_tinygrad(call)
        return memory

    with program.compiling_ahead(device) as begin_compiling:
        replayed(begin_compiling)  # this first pass only has the kernels compiled side by side
    memory = replayed(lambda kernel: program.launched(kernel, device))
    return {name: memory.tensor(value) for name, value in outputs.items()}
