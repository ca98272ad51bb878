"""The self-test behind the capabilities: it builds a small network as a compile step would, and checks the files.

Each part runs in a process of its own, as steps do. The caller must not have opened a device.
"""

import gc
import hashlib
import signal
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from tinygrad import Tensor

from modelkiln_runtime.check import replay
from modelkiln_runtime.errors import KilnError, first_line
from modelkiln_runtime.format import containers
from modelkiln_runtime.run import buffers, samples
from modelkiln_runtime.run.unit import Unit
from stages.accelerate import patches, quick_start
from stages.compile import compiling
from stages.compile.compiling import Compiler
from stages.compile.runner import Runner
from stages.probe import probe_model
from stages.process.channel import channel
from stages.process.child import Child, Ended
from stages.protocol.capabilities import Capabilities, Capability
from stages.protocol.messages import Context
from stages.toolchain.device import open_toolchain

T = TypeVar("T")
_SEEDS = {"first": 1, "relinked": 2, "afresh": 2}  # by file. The last is compiled in another process than the others.
_PATIENCE_S = 180
_TOLERANCE = 0.01  # of the largest value: a texture holds float16, and other weights are off by a half


class Failed(Exception):
    """Says what went wrong."""


def trial(context: Context, on: Capabilities) -> dict[str, str]:
    """Builds with just these capabilities. Gives what the artifacts lack, and why."""
    folder = Path(tempfile.mkdtemp(dir=context.scratch))
    _in_a_child(partial(_compile, context, on, folder, "first", "relinked"))
    _in_a_child(partial(_compile, context, on, folder, "afresh"))
    lacking = _in_a_child(partial(_load, context, on, folder))
    if (folder / "relinked").read_bytes() != (folder / "afresh").read_bytes():
        lacking[Capability.REPEATABLE] = "two processes wrote different files for one network"
    if (folder / "first").stat().st_size > probe_model.SCRATCH_BYTES:
        lacking[Capability.NO_SCRATCH] = "a pickle holds the memory that its kernels work in"
    if Capability.CANONICAL_PICKLES in on and Capability.SIDE_BY_SIDE in lacking:
        raise Failed(lacking[Capability.SIDE_BY_SIDE])
    return lacking


def try_tuning(context: Context) -> None:
    _in_a_child(partial(_tune, context, Path(tempfile.mkdtemp(dir=context.scratch))))


def _open(context: Context, on: Capabilities, checking: bool = False) -> None:
    if Capability.QUICK_START not in on:
        return open_toolchain(context, quickly=False)
    quick_start.install(context, checking)
    try:
        open_toolchain(context, quickly=False)
    except KilnError as error:  # if the device itself is at fault, a trial without the quick start says so
        raise Failed(first_line(error.__cause__ or error)) from error


def _compile(context: Context, on: Capabilities, folder: Path, *files: str) -> None:
    _open(context, on, checking="first" in files)
    compiler, body = Compiler(context, on, {}), b""
    for file in files:
        recipe = probe_model.recipe(folder / f"{file}.parts", _SEEDS[file])
        name = hashlib.sha256(bytes(_SEEDS[file])).hexdigest()
        if Capability.RELINKING in on:
            jit = compiler.link(recipe, body := body or compiler.capture(recipe, name))
        else:
            jit = compiler.capture_plainly(recipe, name)
        compiling.dump(jit, folder / file, "plain", on)
        del jit  # a template can be linked again only once its nodes are gone
        gc.collect()
    tally = compiler.tally
    if Capability.KERNEL_CACHE in on and not tally.lowered + tally.taken:
        raise Failed("no kernel passed through the cache")
    if Capability.KERNEL_OPTIONS in on and not tally.names:
        raise Failed("no kernel was offered any options")
    if Capability.KERNEL_OPTIONS in on and "first" in files and context.tools.device == "CUDA":
        _try_cuda_kernels()


def _try_cuda_kernels() -> None:
    """Those that we write ourselves, of which the small network has none."""
    from stages.accelerate.kernels import hook  # a tinygrad without this capability may lack what it imports

    left, right = np.random.default_rng(0).integers(-2, 3, (2, 9, 40)).astype(np.float16)
    with hook.choosing(hook.Chooser().choose):
        product, gain = Tensor(left) @ Tensor(right).T, Tensor(np.ones(9, np.float16))
        found = patches.OPERATORS.current["LayerNormalization"](product, gain)[0].numpy()
    sums = left.astype(float) @ right.T
    if not np.allclose(found, (sums - sums.mean(1, keepdims=True)) / sums.std(1, keepdims=True), atol=_TOLERANCE):
        raise Failed("a product and its normalisation gave wrong values")


def _load(context: Context, on: Capabilities, folder: Path) -> dict[str, str]:
    _open(context, on)
    inputs = samples.sample(probe_model.SIGNATURE)

    def load(file: str) -> Unit:
        with (folder / file).open("rb") as opened:
            return Unit(containers.load(opened, "plain"), probe_model.SIGNATURE, context.tools)

    for file, seed in _SEEDS.items():
        unit = load(file)
        found = unit.run(inputs)["y"], buffers.read(unit.arguments["total"])
        for value, right in zip(found, probe_model.expected(seed, inputs), strict=True):
            if not np.abs(value - right).max() <= _TOLERANCE * np.abs(right).max():
                raise Failed(f"a small network gave wrong values{' with new weights' * (file == 'relinked')}")
        del unit
        gc.collect()

    if problem := replay.replay_problem(load("first"), replay.LONG):
        raise KilnError(f"replay: with this tinygrad and a small network, {problem}: build with another commit of it")
    alone = load("first").run(inputs)["y"]
    gc.collect()
    other, unit = load("afresh"), load("first")
    unit.write(inputs)
    result = unit.call()["y"]
    other.run(inputs)
    if not np.array_equal(buffers.read(result), alone):
        return {Capability.SIDE_BY_SIDE: "a small network computed differently once another was loaded"}
    return {}


def _tune(context: Context, folder: Path) -> None:
    from stages.accelerate import search  # a tinygrad without this capability may lack what it imports

    open_toolchain(context)
    runner = Runner(probe_model.recipe(folder, 1).models["probe"], context.tools.device, weightless=False)
    unit = Unit(lambda x, total: runner({"x": x}), probe_model.SIGNATURE, context.tools)
    unit.write(samples.sample(unit.signature))
    if not (kernels := search.kernels_of(unit.jit, unit.arguments)):
        raise Failed("the search found no kernel in a small network")
    if not search.search(max(kernels, key=lambda kernel: kernel.seconds), 0).seconds > 0:
        raise Failed("a kernel could not be timed")


def _in_a_child(work: Callable[[], T]) -> T:
    """What says nothing about the tinygrad, such as a full disk or a device that will not open, is raised as it is."""

    def apart() -> T | Exception:
        channel.connect(None)
        signal.alarm(_PATIENCE_S)
        return _outcome(work)

    try:
        with Child(apart) as child:
            result = child.answer()
    except Ended as ended:
        if (status := ended.status) == -signal.SIGKILL:
            raise MemoryError from None
        if status == -signal.SIGALRM:
            raise Failed(f"a small network took more than {_PATIENCE_S} s") from None
        raise Failed(f"it crashed, with {signal.Signals(-status).name if status < 0 else f'status {status}'}") from None
    if isinstance(result, Exception):
        raise result
    return result


def _outcome(work: Callable[[], T]) -> T | Exception:
    try:
        return work()
    except (Failed, OSError, MemoryError) as error:
        return error
    except Exception as error:  # tinygrad raises anything
        traceback.print_exc()
        return error if type(error) is KilnError else Failed(f"{type(error).__name__}: {first_line(error)}")
