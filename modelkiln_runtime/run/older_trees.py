"""Makes tinygrads from before April 2026 safe to use.

This is the only file outside fast/ that needs private names. It acts only under those trees, which no longer change.
"""

from collections.abc import Mapping
from typing import Any

from tinygrad import Device
from tinygrad.nn.state import get_parameters

from ..errors import ReleaseError


def rename_devices(old_names: Mapping[str, str]) -> None:
    """Lets the tinygrad take a device's present name, which targets and manifests use."""
    own = Device._canonicalize
    vars(Device)["_canonicalize"] = lambda device: own(old_names.get(device, device))


def first_copy(jit: Any, name: str) -> Any:
    """Models often have equal files, such as their warps. That matters unless they are canonical pickles.

    Until April 2026, a second copy of a JIT computes into buffers of its own, but returns the first copy's, because a
    result is an interned node. So those nodes remember the first copy, which is used for as long as they live.
    """
    if hasattr(getattr(jit, "captured", None), "jit_cache"):
        for result in get_parameters(jit.captured.ret):
            node, buffer = vars(result.uop), vars(result.uop.base)  # tinygrad holds the second for the first's life
            if name not in node and f"loaded {name}" in buffer:
                raise ReleaseError("a result of an earlier model's is still in use: load this one in a new process")
            jit, buffer[f"loaded {name}"] = node.setdefault(name, jit), True
    return jit
