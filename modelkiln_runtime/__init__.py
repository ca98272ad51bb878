"""Loads and runs a modelkiln release. Needs only numpy and tinygrad.

The names in `__all__` are the public ones. They are imported on first use, so reading a format costs neither.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .camera import nv12_layout
from .errors import InputError, ReleaseError

if TYPE_CHECKING:
    from .calibration import warp_matrix
    from .loading import load

__all__ = ["InputError", "ReleaseError", "load", "nv12_layout", "warp_matrix"]
_LAZY = {"load": ".loading", "warp_matrix": ".calibration"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)
