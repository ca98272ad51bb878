"""Keeps lowered and compiled programs in the cache, for every later unit that has one of their kernels."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from tinygrad import Device, codegen
from tinygrad.engine import realize
from tinygrad.helpers import disable_gc
from tinygrad.uop.ops import Ops, UOp

from stages.backend.optimize.hook import Chooser, choosing, kernel_key
from stages.backend.spare_cores import working_ahead
from stages.backend.store import Store
from stages.process.channel import channel
from stages.protocol.messages import Context


@disable_gc()
def _load(store: Store, key: str) -> UOp | None:
    body = store.get(key)
    return pickle.loads(body) if body else None


class _Lowering:
    """Stands in front of `lower_and_compile`. A kernel is known as it was scheduled, before it is given options."""

    def __init__(self, context: Context, chooser: Chooser | None) -> None:
        self._context, self._chooser, self._store = context, chooser, Store(context, "kernels", __name__)
        self.original = realize.lower_and_compile
        self.programs: dict[str, UOp] = {}
        self.kernels: set[str] = set()  # as the tuning file calls them
        self.missed = 0

    def __call__(self, linear: UOp) -> UOp:
        keys = {call: self._key(call) for call in linear.src if call.src[0].op is Ops.SINK}
        missing = {}
        for key, call in {key: call for call, key in keys.items() if key not in self.programs}.items():
            if (program := _load(self._store, key)) is None:
                missing[key] = call
            else:
                self.programs[key] = program
        self._lower_all(missing)
        calls = {call: call.replace(src=(self.programs[key], *call.src[1:])) for call, key in keys.items()}
        return self.original(linear.replace(src=tuple(calls.get(call, call) for call in linear.src)))

    def _key(self, call: UOp) -> str:
        tree, renderer = call.src[0], Device[str(call.device)].renderer
        options = None
        if self._chooser:
            self.kernels.add(kernel_key(tree))
            if options := self._chooser.tuning.get(kernel_key(tree), ""):
                self._chooser.choose(tree, renderer)  # which says so if the entry no longer applies
        return self._store.key(codegen.to_program_key(tree, renderer), tree.tag, options)

    def _lower_all(self, missing: dict[str, UOp]) -> None:
        tools, lower = self._context.tools, partial(self._lower, missing)
        # A GPU's driver may not survive a fork, and a search must have the device to itself.
        may_fork = (tools.cross or tools.device == "CPU") and not any(call.src[0].arg.beam for call in missing.values())
        with working_ahead(list(missing), lower) if may_fork else nullcontext():
            for done, key in enumerate(missing):
                channel.progress(done, len(missing), "kernels")
                self.programs[key] = lower(key)
        self.missed += len(missing)

    def _lower(self, calls: dict[str, UOp], key: str) -> UOp:
        """Another process may have done it meanwhile."""
        program = _load(self._store, key) if self._store.has(key) else None
        if program is None:
            program = self.original(UOp(Ops.LINEAR, src=(calls[key],))).src[0].src[0]
            self._store.put(key, pickle.dumps(program))
        return program


@contextmanager
def keeping_kernels(context: Context, tuning: dict[str, str] | None) -> Iterator[set[str]]:
    """Kernels that are lowered inside get our options and those of `tuning`, unless that is None.

    The set that it gives collects their names in that file.
    """
    chooser = None if tuning is None else Chooser(tuning)
    with choosing(chooser.choose) if chooser else nullcontext():
        lowering = realize.lower_and_compile = _Lowering(context, chooser)
        try:
            yield lowering.kernels
        finally:
            realize.lower_and_compile = lowering.original
    print(f"lowered {lowering.missed} kernels, and took {len(lowering.programs) - lowering.missed} from the cache")
