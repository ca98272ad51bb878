"""Keeps the code that tinygrad generates for its rewrite patterns, which it would generate anew in every process."""

import atexit
import itertools
import marshal
import pickle
import sys
from typing import Any

from tinygrad.uop import upat
from tinygrad.uop.ops import UPat

from stages.request import Request
from stages.store import Store
from stages.store_keys import store_key


def _shape_of(pattern: UPat) -> tuple[Any, ...]:
    """All that the generated code depends on."""
    sources = [
        _shape_of(next(option)) if isinstance(option, itertools.repeat) else list(map(_shape_of, option))
        for option in pattern.src or ()
    ]
    matches = (sorted(map(int, pattern.op or ())), pattern.match_dtype, pattern.match_tag, pattern.arg)
    return (*matches, pattern.name, pattern.is_any, pattern.strict_length, pattern.required_len, sources)


def keep_patterns(request: Request) -> None:
    """They are one file, which a process that met new ones writes again. If two do so at once, the next makes up."""
    store, key = Store(request.cache, "patterns"), store_key(request, sys.version)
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
