"""How many steps run at once: within the cores, within the memory, and one at a time on a GPU."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

_PROCESS_BYTES = 300 << 20  # a stage with its libraries loaded


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_memory() -> int:
    if chosen := os.environ.get("MODELKILN_MEMORY_MIB", "").strip():
        with contextlib.suppress(ValueError):
            return int(chosen) << 20
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, IndexError):
        limits.append(int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10)
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


class Capacity:
    def __init__(self, jobs: int) -> None:
        self._jobs, self._memory = jobs, available_memory()
        self._running: list[int] = []  # the bytes of each
        self._state = threading.Condition()

    @contextlib.contextmanager
    def reserved(self, data_bytes: int) -> Iterator[None]:
        """A step that could never fit still runs, alone."""
        need = data_bytes + _PROCESS_BYTES

        def fits() -> bool:
            return len(self._running) < self._jobs and sum(self._running) + need <= self._memory

        with self._state:
            self._state.wait_for(lambda: not self._running or fits())
            self._running.append(need)
        try:
            yield
        finally:
            with self._state:
                self._running.remove(need)
                self._state.notify_all()
