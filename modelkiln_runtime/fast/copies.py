"""Copies through a device's allocator, which spares the milliseconds that tinygrad takes to schedule a copy."""

from typing import Any

from ..format import memory
from ..format.memory import PATTERN


def upload(buffer: Any, data: memoryview) -> None:
    buffer.ensure_allocated().allocator._copyin(buffer._buf, data)


def download(buffer: Any, data: memoryview) -> None:
    buffer.allocator._copyout(data, buffer._buf)


def check(device: str) -> None:
    buffer, found = memory.holding(device, PATTERN), memoryview(bytearray(len(PATTERN)))
    download(buffer, found)
    upload(buffer, memoryview(bytearray(PATTERN[::-1])))
    if found != PATTERN or memory.read(buffer) != PATTERN[::-1]:
        raise ValueError("the allocator's copies give wrong bytes")
