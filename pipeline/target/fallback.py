"""A stage that fails in a wing runs again in a new process, without the capability that was at fault."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from stages.protocol.capabilities import OWN_KERNELS, providers_among
from stages.protocol.failures import StageFailed, StageFailure

T = TypeVar("T")
_CRASHED = "Current thread "  # faulthandler writes this, and then that thread's frames, the innermost first
_FRAME = re.compile(r'^  File ".*/(stages/.*)\.py", line \d+ in ', re.MULTILINE)


def doing_without(attempt: Callable[[dict[str, str]], T]) -> tuple[T, list[StageFailure]]:
    """Calls `attempt` until it succeeds, each time with the capabilities to leave out and why.

    It also returns the failures that were overcome. If none of a failure's suspects makes a difference, it is raised.
    """
    failures: list[StageFailure] = []
    blamed: dict[str, str] = {}
    suspect: dict[str, str] = {}
    untried: list[str] = []
    while True:
        try:
            return attempt(blamed | suspect), failures
        except StageFailed as error:
            if not failures or _differs(error.failure, failures[-1]):  # otherwise the suspect was innocent
                failures.append(error.failure)
                blamed |= suspect
                untried = [name for name in error.failure.suspects if name not in blamed]
            if not untried:
                raise StageFailed(failures[-1]) from None
            suspect = {(name := untried.pop(0)): failures[-1].suspects[name]}


def _differs(failure: StageFailure, earlier: StageFailure) -> bool:
    return failure.cause != earlier.cause or not failure.suspects.keys() <= earlier.suspects.keys()


def with_suspects_from_log(failure: StageFailure, log: str, start: int) -> StageFailure:
    """A process that crashes can send nothing, but leaves its stack in the log, after the byte `start`."""
    text = ""
    with contextlib.suppress(OSError), open(log, "rb") as file:
        file.seek(start)
        text = file.read().decode(errors="replace")
    stack = text.rpartition(_CRASHED)[2].partition("\n\n")[0] if _CRASHED in text else ""
    modules = [path.replace("/", ".") for path in _FRAME.findall(stack)]
    # A kernel that our options have shaped may crash as it runs, long after their code has returned. A twin's compile,
    # which is in a child process, may not pass by leaving them out: it is there to find that fault.
    is_a_compile_step = {"stages.compile.unit", "stages.process.stage_process"} <= {*modules}
    has_our_kernels = is_a_compile_step and "stages.process.child" not in modules
    suspects = [*providers_among(modules), *(OWN_KERNELS if has_our_kernels else [])]
    return replace(failure, suspects=dict.fromkeys(map(str, suspects), failure.cause))
