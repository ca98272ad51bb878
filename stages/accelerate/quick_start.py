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

# Some tinygrads import these only as a CPU device opens or runs. Here a fork server imports them once for all stages.
for _name in ("ops_cpu", "ops_npy", "support.compiler_cpu", "graph.hcq", "ops_rdma") if _USES_THE_CPU else ():
    with contextlib.suppress(Exception):  # opening the device meets the error again, and reports it
        importlib.import_module(f"tinygrad.runtime.{_name}")


def look() -> None:
    patches.PATTERN_CODE.current  # noqa: B018


def install(context: Context, checking: bool = False) -> None:
    """Call it before any device opens. With `checking`, all is generated anew, and must equal what was cached."""
    _cache_patterns(context, checking)
    if _USES_THE_CPU and patches.CPU_PROGRAMS.exists() and hasattr(codegen, "to_program_key"):
        _cache_device_programs(context)


def _structure_of(pattern: Any) -> tuple[Any, ...]:
    """Gives every part of a rewrite pattern that its generated code depends on."""
    sources = [
        _structure_of(next(option)) if isinstance(option, itertools.repeat) else list(map(_structure_of, option))
        for option in pattern.src or ()
    ]
    matches = [value for name in _MATCHED if not callable(value := getattr(pattern, name, None))]
    return sorted(map(int, pattern.op or ())), matches, sources


def _cache_patterns(context: Context, checking: bool) -> None:
    """Caches the code generated for rewrite patterns in one file, which a process rewrites if it met new patterns."""
    store = Store(context, "patterns")
    key = store.key(sys.version)
    known: dict[str, tuple[bytes, bytes] | None] = marshal.loads(body) if (body := store.get(key)) else {}
    generate, count = patches.PATTERN_CODE.current, len(known)

    def cached_code(pattern: Any, has_ctx: bool) -> Any:
        if (name := repr((_structure_of(pattern), has_ctx))) not in known or checking:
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

    patches.PATTERN_CODE.set(cached_code)


def _decoded(entry: tuple[bytes, bytes] | None) -> Any:
    return entry and (marshal.loads(entry[0]), pickle.loads(entry[1]))


def _cache_device_programs(context: Context) -> None:
    """Caches the four programs that 0.14's CPU device compiles as it opens, which takes longer than most stages."""
    store, original = Store(context, "kernels"), patches.CPU_PROGRAMS.current

    def lower(tree: Any, renderer: Any) -> Any:
        if body := store.get(key := store.key(codegen.to_program_key(tree, renderer))):
            return pickle.loads(body)
        store.put(key, pickle.dumps(program := original(tree, renderer)))
        return program

    patches.CPU_PROGRAMS.set(lower)
