"""Part of tune:<model>: repeats a variant's compiles to learn their kernels, and has tinygrad search the slowest."""

import collections
import gc
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelkiln_runtime.run import samples
from stages import capabilities
from stages.compile import fused, network, warp
from stages.compile.artifact import load_unit
from stages.process.channel import channel
from stages.protocol import tuning_file
from stages.protocol.compile import Capture, Compile, Compiled, CompileFused, CompileNetwork, CompileWarp
from stages.protocol.messages import Context
from stages.protocol.params import File, Record, Tuning
from stages.protocol.tune import SearchKernels
from stages.protocol.validate import by_kernel
from stages.protocol.variant import KernelVariant

_STAGES: dict[type, Callable[[Any, Context], None]] = {
    CompileNetwork: network.run,
    CompileWarp: warp.run,
    CompileFused: fused.run,
}
_LEAST_SHARE = 0.01  # a kernel with less of the time is not worth a search
_LEAST_GAIN = 1.05


def run(params: SearchKernels, context: Context) -> None:
    deadline, path = time.monotonic() + params.seconds, Path(params.file)
    nonce = os.urandom(8).hex()
    search = capabilities.kernel_search(context)
    ms = collections.defaultdict[str, float](float)  # in one frame, by the kernel's hash
    for compiling in params.compiles:
        with search.meeting() as met:
            times = _kernel_times(compiling, params.optimize, nonce, context)
        for key in met:
            ms[key] += times.get(search.name_of(key), 0)

    done = tuning_file.read(path, params.target).subjects.get(params.subject, tuning_file.History()).searched
    least = _LEAST_SHARE * sum(ms.values())
    waiting = sorted((key for key in ms if key not in done and ms[key] > least), key=lambda key: -ms[key])
    for count, key in enumerate(waiting):
        channel.progress(count, len(waiting), "kernels")
        with channel.alone():
            found = search.search(key, deadline)
        is_faster = found.seconds * _LEAST_GAIN < found.default_seconds
        # The next run repeats a search that was cut short. If this one had all of the time, that would get no further.
        if found.is_whole or (is_faster and not count):
            text = f"{tuning_file.FOUND} {key} {found.options if is_faster else tuning_file.DEFAULT}"
            remark = f"{search.name_of(key)}: {found.default_seconds * 1e6:.1f} -> {found.seconds * 1e6:.1f} us"
            tuning_file.add_result(path, params.target, params.subject, text, remark)
        if not found.is_whole:
            return
    tuning_file.add_result(path, params.target, params.subject, tuning_file.FINISHED, "no slow kernel is left")


def _kernel_times(compiling: Compile, optimize: bool, nonce: str, context: Context) -> dict[str, float]:
    """Gives the milliseconds that one call spends in each kernel, by its name."""
    folder = context.scratch
    unit = Compiled(File(folder / "unit.pkl"), Record(folder / "capture.json", Capture))
    # Relinking would show no kernel. No template answers for a variant that names a kernel which nothing else has.
    own, variant = compiling.variant.read(), Record(folder / "variant.json", KernelVariant)
    variant.write(replace(own, options=own.options | {nonce: tuning_file.DEFAULT}))
    tuning = Tuning({}, Record(folder / "kernels.json", tuple[str, ...])) if optimize else None
    _STAGES[type(compiling)](replace(compiling, unit=unit, optimize=tuning, variant=variant), context)
    gc.collect()  # the compile's buffers have the numbers of those in its file
    loaded = load_unit(unit, context.tools)
    loaded.run(samples.sample(loaded.signature))
    with channel.alone():
        times = capabilities.time_kernels(loaded)
    launches = (replace(each, ms=ms) for each, ms in zip(capabilities.list_launches(loaded.jit), times, strict=True))
    return {kernel.name: kernel.ms or 0 for kernel in by_kernel(launches)}
