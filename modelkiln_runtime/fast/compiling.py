"""Compiles what a file leaves to the machine that loads it."""

import importlib
import importlib.util
from typing import Any


def entry_points() -> Any:
    """The module that has `compile_linear` and `lower_and_compile`. They moved after tinygrad 0.14.0."""
    moved = "tinygrad.codegen.compile"
    return importlib.import_module(moved if importlib.util.find_spec(moved) else "tinygrad.engine.realize")


def retarget(jit: Any) -> None:
    """Compiles a retargetable JIT's programs for this processor, as openpilot's modeld does before the first call."""
    jit.captured._linear = entry_points().lower_and_compile(jit.captured._linear)
