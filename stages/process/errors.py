"""Turns an exception in a stage into a failure: its words, its kind, and the capabilities that may be to blame."""

import subprocess
import sys
import traceback
from dataclasses import replace
from pathlib import Path

from modelkiln_runtime.errors import KilnError, WrongValues, first_line, full_disk
from modelkiln_runtime.format.tinygrad_tree import Tree
from stages.protocol.capabilities import providers_among
from stages.protocol.failures import SENT_FROM_OUTSIDE, StageFailed, StageFailure

_MISMATCHES = (ImportError, AttributeError, TypeError)
_USE_ITS_INTERNALS = (
    "/accelerate/",
    "/emulate/",
    "/stages/toolchain/",
    "/stages/compile/",
    "/stages/probe/",
    "/modelkiln_runtime/",
)


def describe(error: Exception) -> StageFailure:
    if isinstance(error, StageFailed):
        return error.failure
    failure = replace(_in_words(error), is_passing=is_passing_fault(error))
    if isinstance(error, KilnError) and isinstance(error.__cause__, Exception):  # as when a device does not open
        error = error.__cause__
    if isinstance(error, KilnError) or full_disk(error) or (failure.is_passing and not isinstance(error, OSError)):
        return failure  # no wing is to blame for a refusal, for a lack of room or for a compiler that was killed
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return replace(failure, suspects=dict.fromkeys(map(str, providers_among(reversed(modules))), reason_of(error)))


def reason_of(error: BaseException) -> str:
    """Says why a capability failed, with no path of this machine, since the reason goes into keys."""
    if isinstance(error, ModuleNotFoundError) and str(error.name).startswith("stages."):
        return f"{str(error.name).replace('.', '/')} is not installed"
    text = first_line(error).partition(" (/")[0]
    return text if isinstance(error, KilnError | ImportError) else f"{type(error).__name__}: {text}"


def is_passing_fault(error: BaseException | None) -> bool:
    """Whether the machine is at fault, as with a full disk or a killed compiler. That says nothing of a capability."""
    if isinstance(error, subprocess.CalledProcessError):  # a shell reports a signal as 128 plus its number
        return -error.returncode in SENT_FROM_OUTSIDE or error.returncode - 128 in SENT_FROM_OUTSIDE
    if isinstance(error, OSError | MemoryError | subprocess.TimeoutExpired):
        return True
    return error is not None and is_passing_fault(error.__cause__ or error.__context__)


def _in_words(error: Exception) -> StageFailure:
    if isinstance(error, KilnError):
        return StageFailure(str(error), has_wrong_values=isinstance(error, WrongValues))
    if isinstance(error, MemoryError):
        return StageFailure("it ran out of memory: free some, or run fewer steps at once with -n")
    if full := full_disk(error):
        return StageFailure(full)
    if explained := _of_tinygrad(error):
        return explained
    if isinstance(error, ModuleNotFoundError):
        return StageFailure(f"{sys.executable} has no module {error.name}: install it there")
    name = type(error).__name__
    return StageFailure(f"{name}: {next(iter(str(error).splitlines()), '')[:300]}", crash=name)


def _of_tinygrad(error: Exception) -> StageFailure | None:
    """Words for an exception that comes from the target's tinygrad, or from what modelkiln expected of it."""
    if not (tree := Tree.importable()):
        return None
    frames = traceback.extract_tb(error.__traceback__)
    inside = [frame for frame in frames if Path(frame.filename).is_relative_to(tree.package)]
    is_mismatch = isinstance(error, _MISMATCHES) and any(part in frames[-1].filename for part in _USE_ITS_INTERNALS)
    if not inside and not is_mismatch:
        return None
    if tree.age_problem:
        return StageFailure(tree.age_problem)
    if isinstance(error, ModuleNotFoundError) and not str(error.name).startswith("tinygrad"):
        return None
    what, crash = "is not as modelkiln expects", None
    if inside:
        file = Path(inside[-1].filename).relative_to(tree.package)
        what, crash = f"failed at {file}:{inside[-1].lineno}", f"tinygrad/{file}"
    cause = (
        f"tinygrad {what} ({type(error).__name__}: {first_line(error)[:300]}): "
        f"to see whether it builds other models, run `modelkiln matrix {tree.package.parent}`"
    )
    return StageFailure(cause, crash=crash)
