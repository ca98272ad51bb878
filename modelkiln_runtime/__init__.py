"""Loads and runs a modelkiln release. Needs only numpy and tinygrad.

The names in `__all__` are the public ones. They are imported on first use, so reading a format costs neither.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import lock as lock  # importing it starts the watch for child processes
from .errors import InputError, ReleaseError
from .format.camera import nv12_layout
from .format.tinygrad_tree import Tree

if TYPE_CHECKING:
    from .loading import load
    from .run.calibration import warp_matrix

__all__ = ["InputError", "ReleaseError", "load", "nv12_layout", "warp_matrix"]
_LAZY = {"load": ".loading", "warp_matrix": ".run.calibration"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "load" and (tree := Tree.importable()) and tree.age_problem:  # importing it would fail in any way
        raise ReleaseError(tree.age_problem)
    return getattr(importlib.import_module(_LAZY[name], __name__), name)
