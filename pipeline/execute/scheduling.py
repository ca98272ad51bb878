"""When a stale step may run: within the cores, the memory and the GPU, and after the step whose work it can reuse."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

_PROCESS_BYTES = 300 << 20  # a stage with its libraries loaded
_GPU_JOBS, _GPU_BYTES = 12, 4 << 30  # what steps may take of a shared GPU, which may be a small one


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
    def __init__(self, jobs: int, memory: int | None = None) -> None:
        self._jobs, self._memory = jobs, memory or available_memory()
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


class Gpus:
    """A target's GPUs. One build has them at a time, for as long as any of its steps is on them."""

    def __init__(self, is_shared: bool, claim: Callable[[], AbstractContextManager[object]]) -> None:
        self._capacity, self._claim = Capacity(_GPU_JOBS if is_shared else 1, _GPU_BYTES), claim
        self._users, self._claimed, self._lock = 0, contextlib.ExitStack(), threading.Lock()

    @contextlib.contextmanager
    def used(self, data_bytes: int) -> Iterator[None]:
        with self._capacity.reserved(data_bytes):
            with self._lock:
                if not self._users:
                    self._claimed.enter_context(self._claim())
                self._users += 1
            try:
                yield
            finally:
                with self._lock:
                    self._users -= 1
                    if not self._users:
                        self._claimed.close()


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
