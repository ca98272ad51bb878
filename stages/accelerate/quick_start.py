"""Keeps what tinygrad would otherwise work out anew in every process, before it does anything that was asked for."""

import atexit
import contextlib
import importlib
import itertools
import marshal
import os
import pickle
import sys
from typing import Any

import numpy.random  # noqa: F401  # NumPy leaves it until the first sample is drawn
from tinygrad import codegen

from stages.accelerate import patches
from stages.accelerate.store import Store
from stages.protocol.messages import Context

_USES_THE_CPU = "CPU" in os.environ.get("DEV", "")
_MATCHED = ("dtype", "match_dtype", "match_tag", "arg", "name", "is_any", "strict_length", "required_len")

# What some tinygrads import only as a CPU device opens or runs. A fork server so imports it once for all its stages.
for _name in ("ops_cpu", "ops_npy", "support.compiler_cpu", "graph.hcq", "ops_rdma") if _USES_THE_CPU else ():
    with contextlib.suppress(Exception):  # opening the device meets the error again, and reports it
        importlib.import_module(f"tinygrad.runtime.{_name}")


def look() -> None:
    patches.PATTERN_CODE.current  # noqa: B018


def install(context: Context, checking: bool = False) -> None:
    """Before any device opens. `checking` does all the work anyway, and fails where what was kept differs."""
    _keep_patterns(context, checking)
    if _USES_THE_CPU and patches.CPU_PROGRAMS.exists() and hasattr(codegen, "to_program_key"):
        _keep_device_programs(context)


def _shape_of(pattern: Any) -> tuple[Any, ...]:
    """All that the generated code depends on."""
    sources = [
        _shape_of(next(option)) if isinstance(option, itertools.repeat) else list(map(_shape_of, option))
        for option in pattern.src or ()
    ]
    matches = [value for name in _MATCHED if not callable(value := getattr(pattern, name, None))]
    return sorted(map(int, pattern.op or ())), matches, sources


def _keep_patterns(context: Context, checking: bool) -> None:
    """The code generated for rewrite patterns. It is one file, which a process that met new ones writes again."""
    store = Store(context, "patterns")
    key = store.key(sys.version)
    known: dict[str, tuple[bytes, bytes] | None] = marshal.loads(body) if (body := store.get(key)) else {}
    generate, count = patches.PATTERN_CODE.current, len(known)

    def recall(pattern: Any, has_ctx: bool) -> Any:
        if (name := repr((_shape_of(pattern), has_ctx))) not in known or checking:
            found = generate(pattern, has_ctx)
            code = found and compile(found[0], "<pattern>", "exec")
            if name in known and (code, found and found[1]) != (_decoded(known[name]) or (None, None)):
                raise ValueError("two rewrite patterns that look alike have different code")
            known[name] = found and (marshal.dumps(code), pickle.dumps(found[1]))
        return _decoded(known[name])

    @atexit.register
    def save() -> None:
        if len(known) > count:
            store.put(key, marshal.dumps(known))

    patches.PATTERN_CODE.set(recall)


def _decoded(kept: tuple[bytes, bytes] | None) -> Any:
    return kept and (marshal.loads(kept[0]), pickle.loads(kept[1]))


def _keep_device_programs(context: Context) -> None:
    """The four that the CPU device lowers as it opens, which takes longer than most stages' own work."""
    store, original = Store(context, "kernels"), patches.CPU_PROGRAMS.current

    def lower(tree: Any, renderer: Any) -> Any:
        if body := store.get(key := store.key(codegen.to_program_key(tree, renderer))):
            return pickle.loads(body)
        store.put(key, pickle.dumps(program := original(tree, renderer)))
        return program

    patches.CPU_PROGRAMS.set(lower)
