"""Keeps what tinygrad would otherwise work out anew in every process, before it does anything that was asked for."""

import atexit
import itertools
import marshal
import pickle
import sys
from typing import Any

from tinygrad import codegen
from tinygrad.renderer import Renderer
from tinygrad.uop import upat
from tinygrad.uop.ops import UOp, UPat

from stages.backend.store import Store
from stages.protocol.messages import Context


def _shape_of(pattern: UPat) -> tuple[Any, ...]:
    """All that the generated code depends on."""
    sources = [
        _shape_of(next(option)) if isinstance(option, itertools.repeat) else list(map(_shape_of, option))
        for option in pattern.src or ()
    ]
    matches = (sorted(map(int, pattern.op or ())), pattern.match_dtype, pattern.match_tag, pattern.arg)
    return (*matches, pattern.name, pattern.is_any, pattern.strict_length, pattern.required_len, sources)


def keep_patterns(context: Context) -> None:
    """The code generated for rewrite patterns. It is one file, which a process that met new ones writes again."""
    store = Store(context, "patterns")
    key = store.key(sys.version)
    known: dict[str, tuple[bytes, bytes] | None] = marshal.loads(body) if (body := store.get(key)) else {}
    generate, count = upat._get_code, len(known)

    def recall(pattern: UPat, has_ctx: bool) -> Any:
        if (name := repr((_shape_of(pattern), has_ctx))) not in known:
            found = generate(pattern, has_ctx)
            known[name] = found and (marshal.dumps(compile(found[0], "<pattern>", "exec")), pickle.dumps(found[1]))
        return (kept := known[name]) and (marshal.loads(kept[0]), pickle.loads(kept[1]))

    @atexit.register
    def save() -> None:
        if len(known) > count:
            store.put(key, marshal.dumps(known))

    upat._get_code = recall  # type: ignore[assignment]


def keep_device_programs(context: Context) -> None:
    """The four that the CPU device lowers as it opens, which takes longer than most stages' own work."""
    from tinygrad.runtime import ops_cpu

    store = Store(context, "kernels")

    def lower(tree: UOp, renderer: Renderer) -> Any:
        if body := store.get(key := store.key(codegen.to_program_key(tree, renderer))):
            return pickle.loads(body)
        store.put(key, pickle.dumps(program := codegen.do_to_program(tree, renderer)))
        return program

    vars(ops_cpu)["do_to_program"] = lower
