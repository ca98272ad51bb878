"""Runs a function in a child of a stage's process, which must not have opened a device."""

import atexit
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class Ended(Exception):
    """The child process gave no answer. A negative status is a signal's number."""

    def __init__(self, status: int) -> None:
        self.status = status


class Child(Generic[T]):
    """It starts at once. As a context manager, it is killed if nobody has waited for its answer."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._answer = tempfile.TemporaryFile()  # noqa: SIM115  # closed on exit
        sys.stdout.flush()
        self._pid: int | None = os.fork()
        if self._pid == 0:
            try:
                self._answer.write(pickle.dumps(work()))
                self._answer.flush()
                atexit._run_exitfuncs()  # tinygrad hands its devices back in these
            finally:
                os._exit(0)

    def answer(self) -> T:
        status = self._wait()
        self._answer.seek(0)
        try:
            answer: T = pickle.load(self._answer)
        except (EOFError, pickle.UnpicklingError):
            raise Ended(status) from None
        return answer

    def _wait(self) -> int:
        pid, self._pid = self._pid, None
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if pid else 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            self._wait()
        self._answer.close()
