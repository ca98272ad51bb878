"""When a stale step may run: within the cores, the memory and the GPU, and after the step whose work it can reuse."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from pipeline.target.fork_servers import WARM_WAIT_S, ForkServers
from stages.protocol.machine import available_memory

_PROCESS_BYTES = 300 << 20  # a stage with its libraries loaded
_GPU_JOBS, _GPU_BYTES = 12, 4 << 30  # what steps may take of a shared GPU, which may be a small one


class Capacity:
    """Room for stages. `idle_bytes` tells how much of the memory is held by warm processes that wait for work."""

    def __init__(self, jobs: int, memory: int | None = None, idle_bytes: Callable[[], int] = lambda: 0) -> None:
        self._jobs, self._memory, self._idle_bytes = jobs, memory or available_memory(), idle_bytes
        self._running: list[int] = []  # the bytes of each running stage
        self._waiting: list[tuple[int, int]] = []  # the rank and the bytes of each waiting one
        self._state = threading.Condition()

    @contextlib.contextmanager
    def reserved(self, data_bytes: int, rank: int = 0) -> Iterator[None]:
        """Of the waiting steps that fit, the one with the lowest rank runs. One that could never fit runs alone."""
        need = data_bytes + _PROCESS_BYTES

        def is_next() -> bool:
            free = self._memory - sum(self._running) - self._idle_bytes() if self._running else math.inf
            first = min((each for each in self._waiting if each[1] <= free), default=None)
            return len(self._running) < self._jobs and first == (rank, need)

        with self._state:
            self._waiting.append((rank, need))
            try:
                self._state.wait_for(is_next)
                self._running.append(need)
            finally:
                self._waiting.remove((rank, need))
                self._state.notify_all()
        try:
            yield
        finally:
            with self._state:
                self._running.remove(need)
                self._state.notify_all()


class Gpus:
    """A target's GPUs. One build has them at a time, for as long as any of its steps is on them.

    Where only one process may open them, a warm process counts as such a step, until it has waited too long for work.
    """

    def __init__(
        self, is_shared: bool, claim: Callable[[], AbstractContextManager[object]], servers: ForkServers
    ) -> None:
        self.is_shared, self._claim, self._servers = is_shared, claim, servers
        self._capacity = Capacity(_GPU_JOBS if is_shared else 1, _GPU_BYTES)
        self._users, self._claimed, self._lock = 0, contextlib.ExitStack(), threading.Lock()
        self._warm_wait: threading.Timer | None = None  # while it runs, the claim is held for a warm process

    @contextlib.contextmanager
    def used(self, data_bytes: int, rank: int = 0) -> Iterator[None]:
        with self._capacity.reserved(data_bytes, rank):
            with self._lock:
                if self._warm_wait:
                    self._warm_wait.cancel()
                elif not self._users:
                    self._claimed.enter_context(self._claim())
                self._users, self._warm_wait = self._users + 1, None
            try:
                yield
            finally:
                with self._lock:
                    self._users -= 1
                    if not self.is_shared and self._servers.idle_bytes():
                        self._warm_wait = threading.Timer(WARM_WAIT_S, self._give_up_waiting)
                        self._warm_wait.daemon = True
                        self._warm_wait.start()
                    elif not self._users:
                        self._claimed.close()

    def close(self) -> None:
        """Call it once the servers are closed, so that another build need not wait."""
        with self._lock:
            if self._warm_wait:
                self._warm_wait.cancel()
                self._warm_wait = None
                self._claimed.close()

    def _give_up_waiting(self) -> None:
        with self._lock:
            if self._warm_wait is threading.current_thread():  # or a step has come meanwhile
                self._servers.end_warm()
                self._warm_wait = None
                self._claimed.close()


class AffinityGates:
    """Holds back the steps of an affinity until the first has left its work in the cache, for the others to reuse.

    If that work stays in a warm process instead, the steps go on taking turns, so that each finds the process idle.
    """

    def __init__(self, servers: ForkServers) -> None:
        self._servers = servers
        self._gates: dict[str, threading.Lock] = {}
        self._begun: set[str] = set()

    @contextlib.contextmanager
    def passed(self, affinity: str | None) -> Iterator[None]:
        """If the first step fails, the next takes its place."""
        if affinity:
            with self._gates.setdefault(affinity, threading.Lock()):
                if affinity not in self._begun or self._servers.is_warm_for(affinity):
                    yield
                    self._begun.add(affinity)
                    return
        yield
