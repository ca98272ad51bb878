"""One trial of the probe: it builds a small network as a compile step would, and checks the files.

Each part runs in a child process, as steps do. The caller must not have opened a device.
"""

import gc
import io
import os
import signal
import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from modelkiln_runtime.check import basics, chain, replay, sweep
from modelkiln_runtime.check.drive import SEGMENT
from modelkiln_runtime.collector import no_collections
from modelkiln_runtime.errors import DISK_FULL, KilnError, full_disk
from modelkiln_runtime.format import containers
from modelkiln_runtime.run import buffers, compatibility, samples
from modelkiln_runtime.run.unit import Unit
from stages import capabilities
from stages.compile import host_code
from stages.compile.compiler import Compiler, dump
from stages.probe import network
from stages.process.channel import channel
from stages.process.child import begun_apart
from stages.process.errors import is_passing_fault, reason_of
from stages.protocol.capabilities import PROVIDERS, Capabilities, Capability
from stages.protocol.failures import StageFailed, StageFailure
from stages.protocol.machine import cores
from stages.protocol.messages import Context
from stages.toolchain import operators
from stages.toolchain.device import open_toolchain

T = TypeVar("T")
# A failed trial does not tell which of these is at fault. Even one that only looks into a JIT may crash or hang.
TRIED_IN_A_BUILD = (
    Capability.KERNEL_REPAIRS,
    Capability.BINARY_CACHE,
    Capability.CANONICAL_PICKLES,
    Capability.RELINKING,
    Capability.KERNEL_CACHE,
    Capability.KERNEL_OPTIONS,
    Capability.CUDA_KERNELS,
    Capability.KERNEL_SEARCH,
    Capability.QUICK_START,
    Capability.SPTG,
    Capability.KERNEL_COUNTS,
    Capability.KERNEL_TIMES,
    Capability.RETARGETING,
)
TRIED_IN_A_REPLAY = (
    Capability.KERNEL_REPAIRS,
    Capability.BINARY_CACHE,
    Capability.CANONICAL_PICKLES,
    Capability.QUICK_START,
)
_SEEDS = {"first": 1, "relinked": 2, "afresh": 2}  # by file. The last is compiled in another process than the others.
_PATIENCE_S = 180
_SHORT_REPLAY = 30  # calls
_LEAKED_BYTES = 8  # for each call: half the size of the chain's buffers
_EXPONENTIALS = ("Exp in float32", "Sigmoid in float32")
_TOLERANCE = 0.01  # a share of the largest value: a texture holds float16, and other weights are off by a half


def trial(context: Context, allowed: Capabilities) -> dict[str, str]:
    """Builds with just these capabilities. Gives those that the artifacts turn out to lack, and why."""
    folder = Path(tempfile.mkdtemp(dir=context.scratch))
    _in_a_child(partial(_compile, context, allowed, folder, "first", "relinked"))
    _in_a_child(partial(_compile, context, allowed, folder, "afresh"))
    lacking = _in_a_child(partial(_load, context, allowed, folder))
    if (folder / "relinked").read_bytes() != (folder / "afresh").read_bytes():
        lacking[Capability.REPEATABLE] = "two processes wrote different files for one network"
    if (folder / "first").stat().st_size > network.SCRATCH_BYTES:
        lacking[Capability.NO_SCRATCH] = "a pickle holds the memory that its kernels work in"
    if Capability.CANONICAL_PICKLES in allowed and Capability.SIDE_BY_SIDE in lacking:
        raise StageFailed(StageFailure(lacking[Capability.SIDE_BY_SIDE]))
    return lacking


def _compile(context: Context, allowed: Capabilities, folder: Path, *files: str) -> None:
    if Capability.QUICK_START in allowed and "first" in files:
        capabilities.start_quickly(context, checking=True)
        allowed = allowed.without({Capability.QUICK_START: "it is installed already"})
    open_toolchain(context, allowed)
    compiler = Compiler(context, allowed, keeps_calls=Capability.SPTG in allowed)
    for file in files:
        jit = compiler.compile(network.recipe(folder / f"{file}.parts", _SEEDS[file]), "plain")
        dump(jit, folder / file, "plain", allowed)
        del jit
        gc.collect()
    tally = compiler.tally
    if Capability.KERNEL_CACHE in allowed and not tally.lowered + tally.from_cache:
        raise KilnError("no kernel passed through the cache")
    if Capability.KERNEL_OPTIONS in allowed and not tally.names:
        raise KilnError("no kernel was offered any options")
    if Capability.KERNEL_OPTIONS in allowed and "first" in files:
        _check_own_arithmetic(compiler)
    if Capability.CUDA_KERNELS in allowed and "first" in files:
        capabilities.check_cuda_kernels(context)


def _check_own_arithmetic(compiler: Compiler) -> None:
    """Our kernels have an exponential of their own. Where tinygrad's is wrong too, `check_basics` reports that."""
    device = compiler.context.tools.device
    with compiler.lowering():
        ours = sweep.problems([name for name in sweep.NAMES.get("float32", ()) if name in _EXPONENTIALS], device)
    for name, problem in ours.items():
        if problem and not sweep.problems([name], device)[name]:
            raise KilnError(problem)


def _load(context: Context, allowed: Capabilities, folder: Path) -> dict[str, str]:
    open_toolchain(context, allowed)
    inputs = samples.sample(network.SIGNATURE)

    def load(file: str) -> Unit:
        gc.collect()
        with (folder / file).open("rb") as opened:
            return Unit(containers.load(opened, "plain"), network.SIGNATURE, context.tools)

    for file in _SEEDS:
        _check_values(load(file), file)
    alone = load("first").run(inputs)["y"]
    other, unit = load("afresh"), load("first")
    unit.write(inputs)
    result = unit.call()["y"]
    other.run(inputs)
    if not np.array_equal(buffers.read(result), alone):
        return {Capability.SIDE_BY_SIDE: "a small network computed differently once another was loaded"}
    del other, unit, result
    _replay(load("first"), _SHORT_REPLAY)
    return _failed_inspections(allowed, partial(load, "first"))


def long_replay(context: Context, allowed: Capabilities) -> dict[str, str]:
    """Fails if a JIT goes wrong after many calls, or after many launches of its kernels. It finds no properties."""
    can_count, stride = Capability.KERNEL_COUNTS in allowed, chain.stride(context.tools)
    allowed = allowed.without({each: "the chain is no network" for each in PROVIDERS if each not in TRIED_IN_A_REPLAY})

    def work(length: int) -> None:
        signal.alarm(10 * _PATIENCE_S)  # a slow processor takes minutes over so many launches
        own = replace(context, scratch=Path(tempfile.mkdtemp(dir=context.scratch)))
        open_toolchain(own, allowed)
        jit = Compiler(own, allowed).compile(network.chained(context.tools.device, length), "plain")
        dump(jit, file := own.scratch / "chain", "plain", allowed)
        del jit
        gc.collect()
        with file.open("rb") as opened:
            unit = Unit(containers.load(opened, "plain"), chain.SIGNATURE, context.tools)
        if length == 1 and can_count:
            _replay_without_a_leak(unit, stride)
        elif length == 1:
            _replay(unit, SEGMENT, stride)
        else:  # an emulator has none of a device's counters of launches
            _replay(unit, SEGMENT // 10 if context.tools.cross else SEGMENT)

    replays = [partial(work, length) for length in network.CHAIN_LENGTHS]
    if cores() > 1 and context.tools.allows_many_processes:  # every compile waits for the probe, so cores are idle
        _in_children(replays)
    else:
        for each in replays:
            _in_a_child(each)
    return {}


def _replay(unit: Unit, checks: int, stride: int = 1) -> None:
    if problem := replay.replay_problem(unit, checks, stride):
        raise StageFailed(StageFailure(f"replay: with a small network, {problem}", has_wrong_values=True))


def _replay_without_a_leak(unit: Unit, stride: int) -> None:
    """A JIT that keeps a buffer from each call fills a car's memory in the end, although all its outputs are right.

    So does one that leaves its buffers to the garbage collector, which openpilot switches off.
    """
    held = []
    with no_collections():
        for checks in (_SHORT_REPLAY, SEGMENT):
            _replay(unit, checks, stride)
            held.append(capabilities.count_held_bytes())
    if (growth := held[1] - held[0]) >= (calls := SEGMENT * stride) * _LEAKED_BYTES:
        cause = f"replay: a small network holds {growth:,} more bytes of the device after {calls:,} calls"
        raise StageFailed(StageFailure(cause, has_wrong_values=True))


def check_basics(context: Context, allowed: Capabilities, tries_large_values: bool) -> dict[str, str]:
    """Refuses a tinygrad that gets one of them wrong, unless that is an operator, which only some models have.

    Gives what `Capabilities.basics` holds. A device may be unable to try some, for lack of float16.
    """
    device, found = context.tools.device, dict[str, str]()

    def sweep_of(names: Sequence[str]) -> dict[str, str]:
        operators.mend()
        problems = sweep.problems(names, device, tries_large_values)
        return {name: problem for name, problem in problems.items() if problem or tries_large_values}

    def work(check: Callable[[], T]) -> T:
        open_toolchain(context, allowed)
        if "CC" not in os.environ:  # a camera's buffer is a tensor of the CPU, whatever the device
            compatibility.open_device("CPU")
        return check()

    def attempt(title: str, check: Callable[[], dict[str, str]]) -> None:
        try:
            found.update(_in_a_child(partial(work, check)))
        except StageFailed as error:
            say = channel.provisional if error.failure.is_passing else channel.note
            say(f"{title} could not be tried: {error}")

    for name in basics.CHECKS:
        attempt(name, partial(lambda name: {name: basics.CHECKS[name](device) or ""}, name))
        if problem := found.get(name):
            raise KilnError(f"{problem}: build with another commit of tinygrad")
    for dtype, names in sweep.NAMES.items():
        attempt(f"operators in {dtype}", partial(sweep_of, names))
    return found


def _check_values(unit: Unit, file: str) -> None:
    inputs = samples.sample(network.SIGNATURE)
    found = unit.run(inputs)["y"], buffers.read(unit.arguments["total"])
    for value, right in zip(found, network.expected(_SEEDS[file], inputs), strict=True):
        if not np.abs(value - right).max() <= _TOLERANCE * np.abs(right).max():
            raise KilnError(f"a small network gave wrong values{' with new weights' * (file == 'relinked')}")


def _failed_inspections(allowed: Capabilities, load: Callable[[], Unit]) -> dict[str, str]:
    """Tries the capabilities that only look into a finished JIT. Each can fail by itself."""
    failed: dict[str, str] = {}
    for capability, inspect in _INSPECTIONS.items():
        try:
            if capability in allowed:
                inspect(load())
        except Exception as error:  # tinygrad raises anything
            if is_passing_fault(error):
                raise
            traceback.print_exc()
            failed[capability] = reason_of(error)
    return failed


def _count(unit: Unit) -> None:
    if (count := capabilities.count_kernels(unit.jit)) < network.FEWEST_KERNELS:
        raise KilnError(f"a network of at least {network.FEWEST_KERNELS} kernels was counted as {count}")


def _time(unit: Unit) -> None:
    unit.run(samples.sample(unit.signature))
    if len(capabilities.time_kernels(unit)) < network.FEWEST_KERNELS:
        raise KilnError("not every kernel of a small network could be timed")


def _write_sptg(unit: Unit) -> None:
    capabilities.write_sptg({"probe": unit}, {}, file := io.BytesIO(), unit.toolchain.cross)
    if not unit.toolchain.cross:
        file.seek(0)
        reloaded = Unit(containers.load(file, containers.SPTG)["probe"], unit.signature, unit.toolchain)
        if reloaded.selftest() != unit.selftest():
            raise KilnError("a small network computed differently once it was read back")


def _retarget(unit: Unit) -> None:
    capabilities.make_retargetable(unit.jit)
    host_code.check_retargetable(unit.jit)
    capabilities.retarget(unit.jit)
    _check_values(unit, "first")


_INSPECTIONS = {
    Capability.KERNEL_COUNTS: _count,
    Capability.KERNEL_TIMES: _time,
    Capability.SPTG: _write_sptg,
    Capability.RETARGETING: _retarget,
}


def _in_a_child(work: Callable[[], T]) -> T:
    return _in_children([work])[0]


def _in_children(works: Sequence[Callable[[], T]]) -> list[T]:
    """Does the works at once, and raises the failure of the first in the list that has one.

    A failure's cause goes into keys, so it names no path. Only a replay's counts as having wrong values.
    """

    def timed(work: Callable[[], T]) -> T:
        channel.connect(None)
        signal.alarm(_PATIENCE_S)
        try:
            return work()
        except StageFailed:
            raise
        except Exception as error:  # tinygrad raises anything
            cause = full_disk(error) or reason_of(error)
            raise StageFailed(StageFailure(cause, is_passing=is_passing_fault(error))) from error

    try:
        with ExitStack() as stack:
            results = [stack.enter_context(begun_apart(partial(timed, work))) for work in works]
            return [result() for result in results]
    except StageFailed as error:
        if error.failure.cause == DISK_FULL:
            raise KilnError(DISK_FULL) from None
        if error.failure.crash == signal.SIGALRM.name:
            raise StageFailed(replace(error.failure, cause="a small network took too long")) from None
        raise
