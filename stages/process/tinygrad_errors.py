"""Words for an exception that comes from the target's tinygrad, or from what modelkiln expected of it."""

import traceback
from pathlib import Path

from modelkiln_runtime.errors import first_line
from modelkiln_runtime.format.tinygrad_tree import Tree
from stages.protocol.failures import StageFailure

_MISMATCHES = (ImportError, AttributeError, TypeError)
_USE_ITS_INTERNALS = ("/accelerate/", "/emulate/", "/stages/toolchain/", "/stages/compile/", "/modelkiln_runtime/")


def explain(error: Exception) -> StageFailure | None:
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
