"""Searches the options of a model's kernels on the device, and adds the winners to the tuning file."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.signature import Signature
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run import samples
from modelkiln_runtime.run.unit import Unit
from stages.accelerate import patches, search
from stages.accelerate.relinking import loaded_runner
from stages.compile.runner import PreparedNetwork
from stages.compile.warp import warp_function
from stages.process.channel import channel
from stages.protocol import tuning_file
from stages.protocol.messages import Context
from stages.protocol.tune import Tune


def _units(params: Tune, tools: Toolchain) -> Iterator[tuple[Callable[..., Any], Signature]]:
    """Yields the functions that the compile stages capture. A fused model has the same kernels, apart from queues."""
    for network in map(PreparedNetwork.read, params.networks.values()):
        runner = loaded_runner(network, tools.device)
        yield lambda runner=runner, **inputs: runner(inputs), network.signature
    for warp in params.warps:
        yield warp_function(warp, tools.warp_device, optimize=True), warp.signature


def look() -> None:
    patches.LOWER_ALL.current  # noqa: B018


def tune(params: Tune, context: Context) -> None:
    deadline, path, target = time.monotonic() + params.seconds, Path(params.file), params.target
    found: dict[str, search.Kernel] = {}
    for function, signature in _units(params, context.tools):
        unit = Unit(function, signature, context.tools)
        unit.write(samples.sample(signature, 1))
        found |= {kernel.key: kernel for kernel in search.kernels_of(function, unit.arguments)}
    if not any(kernel.seconds > 0 for kernel in found.values()):
        raise KilnError("the target's tinygrad does not allow tuning: no kernel could be timed")

    done = tuning_file.read_entries(path, target)
    waiting = sorted((kernel for key, kernel in found.items() if key not in done), key=lambda kernel: -kernel.seconds)
    saved = 0.0
    while waiting:
        channel.progress(len(found) - len(waiting), len(found), "kernels")
        share = waiting[0].seconds / sum(kernel.seconds for kernel in waiting)
        winner = search.search(kernel := waiting[0], max(deadline - time.monotonic(), 0) * share)
        remark = f"{kernel.name}: {winner.default_seconds * 1e6:.1f} -> {winner.seconds * 1e6:.1f} us"
        tuning_file.add_entry(path, target, kernel.key, winner.options or tuning_file.DEFAULT, remark)
        saved += kernel.seconds * (1 - winner.seconds / winner.default_seconds)
        done = tuning_file.read_entries(path, target)  # another model's search may have done some meanwhile
        waiting = [kernel for kernel in waiting if kernel.key not in done]
        if time.monotonic() >= deadline:  # this comes last, so that even the shortest run gets one kernel further
            break
    total = sum(kernel.seconds for kernel in found.values())
    channel.note(
        f"{len(found) - len(waiting)} of {len(found)} kernels are in {path.name}; "
        f"this search saved {saved * 1e3:.2f} of their {total * 1e3:.2f} ms"
        + ("; run it again to go on" if waiting else "")
    )
