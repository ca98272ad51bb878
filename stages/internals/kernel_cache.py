"""Keeps tinygrad's lowered and compiled programs in the cache, for every later unit that has one of them."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tinygrad import codegen
from tinygrad.engine import realize
from tinygrad.helpers import disable_gc
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import UOp

from stages.request import Request
from stages.store import Store
from stages.store_keys import store_key

_Key = tuple[Any, ...]  # tinygrad's: the kernel's tree with its options, the renderer, and the settings of lowering


class _Programs(dict[_Key, UOp]):
    """Stands in for tinygrad's own table of programs, which lasts only as long as the process."""

    def __init__(self, request: Request) -> None:
        self._request, self._store = request, Store(request.cache, "kernels")
        self.missed: set[_Key] = set()

    @disable_gc()
    def get(self, key: _Key, default: Any = None) -> Any:
        if not super().__contains__(key) and key not in self.missed:
            if body := self._store.get(store_key(self._request, key)):
                super().__setitem__(key, pickle.loads(body))
            else:
                self.missed.add(key)
        return super().get(key, default)

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    def __setitem__(self, key: _Key, program: UOp) -> None:
        super().__setitem__(key, program)
        self._store.put(store_key(self._request, key), pickle.dumps(program))


@contextmanager
def keeping_kernels(request: Request) -> Iterator[None]:
    programs = codegen.to_program_cache = realize.to_program_cache = _Programs(request)
    yield
    print(f"lowered {len(programs.missed)} kernels, and took {len(programs) - len(programs.missed)} from the cache")


def keep_device_programs(request: Request) -> None:
    """The CPU device lowers four programs of its own as it opens, which takes longer than most stages' work."""
    from tinygrad.runtime import ops_cpu

    programs = _Programs(request)

    def lower(tree: UOp, renderer: Renderer) -> UOp:
        if (key := codegen.to_program_key(tree, renderer)) not in programs:
            programs[key] = codegen.do_to_program(tree, renderer)
        return programs[key]

    ops_cpu.do_to_program = lower
