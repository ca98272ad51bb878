"""Spreads a reference's runs over the cores. Each run has one thread, so no result depends on how many there are.

A process may always make one run. Each further one takes a lock that stands for a core, and all steps on the machine
share those locks, so references that are made side by side divide the cores between them.
"""

import fcntl
import functools
import os
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from stages.process.channel import channel
from stages.protocol.machine import available_memory, cores

T = TypeVar("T")
_SMALLEST_SHARED = 1 << 17  # weights and input values; a smaller model's run is over before a thread has woken
_RUN_BYTES = 1 << 30  # the working memory that we count on for one run
_NICENESS = 5  # so that the runs yield to steps of other kinds
_WAIT_S = 0.1


class _Threads:
    def __init__(self) -> None:
        self.count = max(1, min(cores(), available_memory() // _RUN_BYTES))
        self._pool, self._own_core = ThreadPoolExecutor(self.count, initializer=_be_nice), threading.Lock()
        self.fillers: list[Callable[[], object]] = []  # each begins a run that is in no hurry

    def start(self, run: Callable[[], T]) -> Future[T]:
        return self._pool.submit(self._on_a_core, run)

    def _on_a_core(self, run: Callable[[], T]) -> T:
        wait = 0.0
        while not self._own_core.acquire(timeout=wait):
            if spare := _spare_core():
                with spare:
                    return run()
            wait = _WAIT_S
        try:
            return run()
        finally:
            self._own_core.release()


_threads = functools.cache(_Threads)
os.register_at_fork(after_in_child=_threads.cache_clear)


def _be_nice() -> None:
    if sys.platform == "linux":  # elsewhere it would apply to the whole process
        with suppress(OSError):
            os.nice(_NICENESS)


def _spare_core() -> BinaryIO | None:
    """Returns a locked file, which gives the core back when it is closed or its process ends."""
    folder = Path(tempfile.gettempdir(), f"modelkiln-cores-{os.getuid()}")
    with suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        for number in range(1, cores()):
            file = os.fdopen(os.open(folder / str(number), os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb")
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return file
            file.close()
    return None


def begun(run: Callable[[], T], size: int) -> Callable[[], T]:
    """Begins a run of a model of that size. Call what this returns, once, for the result."""
    return _threads().start(run).result if size >= _SMALLEST_SHARED else run


def as_filler(run: Callable[[], T], size: int) -> Callable[[], T]:
    """Like `begun`, but the run queues behind those of the next `results`, to take the cores that they leave idle."""
    begin = functools.cache(lambda: begun(run, size))
    _threads().fillers.append(begin)
    return lambda: begin()()


def results(runs: Sequence[Callable[[], T]], size: int, unit: str) -> Iterator[T]:
    """Yields each run's result in order, and shows progress. Only a few are made ahead, since they may be large."""
    pending = deque[Callable[[], T]]()
    for done in range(len(runs)):
        channel.progress(done, len(runs), unit)
        pending.extend(begun(run, size) for run in runs[done + len(pending) : done + 2 * _threads().count])
        while _threads().fillers:
            _threads().fillers.pop(0)()
        yield pending.popleft()()
