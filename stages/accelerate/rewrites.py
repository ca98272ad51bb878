"""Remembers tinygrad's index arithmetic while it lowers one kernel.

tinygrad simplifies each index from its leaves up, again for every condition and every shape that a texture could have.
A kernel's indices share nearly all their nodes, and what a node simplifies to depends on nothing but the node.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from stages.accelerate import patches


@contextmanager
def remembered() -> Iterator[None]:
    if not patches.REWRITE.exists():
        yield
        return
    symbolic, ops = (vars(importlib.import_module(f"tinygrad.uop.{name}")) for name in ("symbolic", "ops"))
    simplifying, substituting = (symbolic.get("symbolic"), symbolic.get("sym")), ops.get("_substitute")
    results: dict[tuple[Any, ...], dict[Any, Any]] = {}  # for each kind of rewrite, what it has made of each node

    def rewrite(original: Callable[[Any, Any], Any], context: Any, root: Any) -> Any:
        kind: tuple[Any, ...]
        if context.pm and context.pm in simplifying and context.bpm is None and context.ctx is None:
            kind = (context.pm,)
        elif context.pm is None and context.bpm is substituting:
            kind = tuple(context.ctx.items())
        else:
            return original(context, root)
        kind += (getattr(context, "enter_calls", None),)
        # The results leave the table while in use, since a rule may start a nested rewrite that must not change them.
        context.replace = results.pop(kind, {})
        result = original(context, root)
        results[kind] = context.replace
        return result

    with patches.REWRITE.wrapped(rewrite):
        yield
