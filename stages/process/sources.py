"""Tells whether the code that this process runs is still the code on disk, from which keys are made.

A file that was edited and put back has its old content, but may have been imported in between. Its change time shows.
"""

import importlib.util
import os
import sys

from modelkiln_runtime.files import signature
from modelkiln_runtime.format.tinygrad_tree import Tree
from stages.protocol.code import PACKAGES

_at_start: dict[str, tuple[int, ...] | None] = {}  # by path


def watch() -> None:
    """Call it before tinygrad or a stage is imported."""
    for package in map(importlib.util.find_spec, (*PACKAGES, "tinygrad")):
        for root in (package and package.submodule_search_locations) or ():
            for folder, _, names in os.walk(root, followlinks=True):
                paths = (f"{folder}/{name}" for name in names if name.endswith(".py"))
                _at_start.update((path, _signature(path)) for path in paths)
    if tree := Tree.importable():  # its ONNX reader may lie outside the package
        reader = str(tree.package / tree.reader)
        _at_start[reader] = _signature(reader)


def edited() -> str | None:
    """The file of an imported module that was written to since `watch`."""
    paths = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return next((path for path in paths if path in _at_start and _signature(path) != _at_start[path]), None)


def _signature(path: str) -> tuple[int, ...] | None:
    try:
        return signature(os.stat(path))
    except OSError:
        return None
