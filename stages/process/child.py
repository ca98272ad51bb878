"""Runs a function in a child of a stage's process, which must not have opened a device."""

import atexit
import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from stages.process.errors import describe
from stages.protocol.failures import StageFailed, StageFailure, death

T = TypeVar("T")


def apart(work: Callable[[], T]) -> T:
    """Does the work in a process of its own, as a step would. If that fails in any way, it raises StageFailed."""
    with begun_apart(work) as result:
        return result()


@contextmanager
def begun_apart(work: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Begins what `apart` does, and gives a function that waits for the result. Leaving the block ends the work."""
    status: int | None = None

    def result() -> T:
        nonlocal status
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        file.seek(0)
        try:
            answer: T | StageFailure = pickle.load(file)
        except (EOFError, pickle.UnpicklingError):
            answer = death(status)
        if isinstance(answer, StageFailure):
            raise StageFailed(answer)
        return answer

    with tempfile.TemporaryFile() as file:
        sys.stdout.flush()
        if (pid := os.fork()) == 0:
            try:
                file.write(pickle.dumps(_answer_of(work)))
                file.flush()
                atexit._run_exitfuncs()  # tinygrad hands its devices back in these
            finally:
                os._exit(0)
        try:
            yield result
        finally:
            if status is None:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _answer_of(work: Callable[[], T]) -> T | StageFailure:
    try:
        return work()
    except Exception as error:  # tinygrad raises exceptions of every type
        traceback.print_exc()
        return describe(error)
