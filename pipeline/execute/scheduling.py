"""When a stale step may run: within the cores and the memory, and after the step whose work it can reuse."""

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


class FirstCompiles:
    """Holds back the other compiles of an architecture until the first has left its template."""

    def __init__(self) -> None:
        self._gates: dict[str, threading.Lock] = {}
        self._compiled: set[str] = set()

    @contextlib.contextmanager
    def taking(self, architecture: str | None) -> Iterator[None]:
        """If the first one fails, the next takes its place."""
        if architecture:
            with self._gates.setdefault(architecture, threading.Lock()):
                if architecture not in self._compiled:
                    yield
                    self._compiled.add(architecture)
                    return
        yield
