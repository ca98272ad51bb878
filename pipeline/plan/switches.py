"""The variants that are worth a trial on a target, each as the switches that make it."""

import re
from collections.abc import Iterator
from pathlib import Path

from modelkiln_runtime.format.devices import facts_of
from pipeline.plan.optimizing import Optimizing
from stages.protocol.capabilities import OWN_KERNELS, Capabilities
from stages.protocol.variant import REWRITES, SETTINGS, GraphVariant


def switches(optimizing: Optimizing, capabilities: Capabilities, tinygrad: Path) -> list[str]:
    """The likeliest gains come first. Our own ways were measured to win where `optimize` is on by default."""
    ours, tinygrads = list(_ours(optimizing, capabilities)), list(_tinygrads(optimizing, _settings_in(tinygrad)))
    return [*tinygrads, *ours] if optimizing.is_on else [*ours[:1], *tinygrads[:1], *ours[1:], *tinygrads[1:]]


def _ours(optimizing: Optimizing, capabilities: Capabilities) -> Iterator[str]:
    if optimizing.target.entry.optimize is False:
        return
    default = optimizing.rewriting
    yield from (f"rewrites={name}" for name in REWRITES if GraphVariant(name).applied(default) != default)
    if any(each in capabilities for each in OWN_KERNELS):
        # The rewrites lay weights out for our kernels, so each may lose without the other.
        yield from ("kernels=off", "rewrites=portable kernels=off") if optimizing.is_on else ("kernels=on",)


def _tinygrads(optimizing: Optimizing, known: set[str]) -> Iterator[str]:
    target = optimizing.target
    is_gpu = target.device != "CPU"
    has_tensor_cores = is_gpu and not facts_of(target.device).textures
    worth_trying = (
        ({"TC_OPT": "2"}, has_tensor_cores),  # convolutions use them too
        ({"TC_OPT": "2", "TC_MIN_GLOBALS": "32"}, has_tensor_cores),  # as openpilot compiles for its eGPU
        ({"NOLOCALS": "0"}, target.is_on("NOLOCALS")),
        ({"OCCUPANCY_FLOOR": "1024"}, target.is_on("IMAGE")),
        ({"OCCUPANCY_FLOOR": "16384"}, target.is_on("IMAGE")),
        ({"MV": "0"}, is_gpu),  # the special case for a product of a matrix and a vector
        ({"TC": "0"}, has_tensor_cores),
        ({"SPLIT_REDUCEOP": "0"}, True),
        ({"OPENPILOT_HACKS": "1"}, is_gpu and not target.is_on("FLOAT16")),  # with FLOAT16 it would round more values
    )
    for settings, applies in worth_trying:
        if applies and settings.keys() <= known and not settings.items() <= target.env.items():
            yield " ".join(f"{name}={value}" for name, value in settings.items())


def _settings_in(tinygrad: Path) -> set[str]:
    """The settings that this tinygrad's source names, in whichever file."""
    files = (path for path in tinygrad.rglob("*.py") if "autogen" not in path.relative_to(tinygrad).parts)
    source = b"".join(path.read_bytes() for path in files)
    return {name for name in SETTINGS if re.search(rf"""\(["']{name}["']""".encode(), source)}
