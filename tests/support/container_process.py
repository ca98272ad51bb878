"""The two sides of the container tests. Each needs its own process, because a pickle proves nothing in its maker's."""

import itertools
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from tinygrad import Device, Tensor, TinyJit
from tinygrad.uop.ops import UOp

from modelkiln_runtime.fast import streaming
from modelkiln_runtime.format import containers, memory, parts

RNG = np.random.default_rng(0)
FIRST, SECOND = RNG.standard_normal((2, 7, 7), np.float32)
CONTENTS = [RNG.bytes(size) for size in (4, 252, 256, 260, (8 << 20) + 12, *RNG.integers(1, 500, 20) * 4)]


def holding(data):
    return memory.buffer_of(Tensor(np.frombuffer(bytearray(data), np.int32)).realize())


def write(folder):
    UOp.unique_num = itertools.count(1 << 40)  # or the reader's own tensors would share these buffers
    both, state = Tensor(np.stack([FIRST, SECOND])).realize(), Tensor(np.zeros(7, np.float32)).realize()

    def step(x):
        hidden = (x.to(Device.DEFAULT) @ both[0]).relu().contiguous()
        state.assign(state + hidden).realize()
        return (state @ both[1].contiguous()).realize()

    jit = TinyJit(step)  # tinygrad 0.12 would prune the in-place update
    for _ in range(3):
        jit(x=Tensor(np.zeros(7, np.float32), device="NPY"))
    buffers = [holding(data) for data in CONTENTS]
    scratch = streaming.empty_like(memory.allocate(Device.DEFAULT, 1 << 24))
    value = {
        "jit": jit,
        "view": memory.view(buffers[3], 8, 12),
        "buffers": buffers,
        "again": buffers[1],
        "scratch": [scratch, scratch.view(*memory.view_arguments(buffers[0], 4))],
        "npy": memory.buffer_of(Tensor(FIRST, device="NPY")),
    }
    for name in containers.NAMES:
        with (folder / name).open("wb") as file:
            containers.dump(value, file, name)


def load_from_parts(path, name):
    with ExitStack() as stack:
        files = [stack.enter_context(part.open("rb")) for part in parts.split(path, path.parent, name, "parts", 99999)]
        return containers.load(parts.joined(files), name)


def load_as_a_fork(path, name):
    from tests.support.fork_consumer import unpickle  # it imports onnx, which the other processes are spared

    return unpickle(path.read_bytes(), name)


def read(folder, name, loader):
    value, state = globals()[loader](folder / name, name), np.zeros(7, np.float32)
    for x in RNG.standard_normal((4, 7), np.float32):
        state += np.maximum(x @ FIRST, 0)
        np.testing.assert_allclose(value["jit"](x=Tensor(x, device="NPY")).numpy(), state @ SECOND, atol=1e-4)
    assert [memory.read(buffer) for buffer in value["buffers"]] == CONTENTS
    assert memory.read(value["view"]) == CONTENTS[3][12:20]
    assert value["view"].base is value["buffers"][3].base
    assert value["view"].offset == value["buffers"][3].offset + 12
    assert all(buffer.offset % 256 == 0 for buffer in value["buffers"])
    assert value["again"] is value["buffers"][1] or loader == "load_as_a_fork"
    assert not value["scratch"][0].is_allocated()
    assert value["scratch"][1].base is value["scratch"][0]
    assert (value["npy"].device, memory.read(value["npy"])) == ("NPY", FIRST.tobytes())
    print("all equal")


def growth(folder, name, action):
    """Prints how far the peak of resident memory rises, in units of the weights' size."""

    def kib(field):
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

    memory.read(holding(b"warm"))
    buffers = [memory.holding(Device.DEFAULT, bytes(4 << 20)) for _ in range(32)] if action == "dump" else []
    Path("/proc/self/clear_refs").write_text("5")
    before = kib("VmRSS:")
    with (folder / name).open("wb" if buffers else "rb") as file:
        containers.dump(buffers, file, name) if buffers else containers.load(file, name)
    print((kib("VmHWM:") - before) / (128 << 10))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
