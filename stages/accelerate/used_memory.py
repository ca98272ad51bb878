"""Fills new buffers with NaN. In a build they would hold zeros, and in a car whatever was there before."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from modelkiln_runtime.check.watched import POISON
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run import buffers
from stages.accelerate import patches

_NOT_A_TENSOR_S = ("external_ptr", "host", "uncached", "cpu_access")  # a driver may count on zeros in its own buffers


def with_used_memory(tools: Toolchain) -> AbstractContextManager[None]:
    devices = [device for device in (tools.device, tools.warp_device) if buffers.direct_copies(device)]

    def allocate(original: Callable[..., Any], buffer: Any, *memory: Any, **named: Any) -> Any:
        result = original(buffer, *memory, **named)
        is_new = buffer.base is buffer and all(each is None for each in (*memory, *named.values()))
        is_special = any(getattr(buffer.options, name, None) for name in _NOT_A_TENSOR_S)
        if buffer.device in devices and is_new and not is_special:
            buffers.fill(buffer, bytes([POISON]) * buffer.nbytes)
        return result

    return patches.ALLOCATE.wrapped(allocate)
