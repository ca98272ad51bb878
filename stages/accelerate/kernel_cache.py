"""Keeps lowered and compiled programs in the cache, for every later unit that has one of their kernels."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from tinygrad import helpers
from tinygrad.uop.ops import UOp

from modelkiln_runtime.collector import no_collections
from stages.accelerate import generations, patches, rewrites
from stages.accelerate.spare_cores import working_ahead
from stages.accelerate.store import Store
from stages.process.channel import channel
from stages.protocol.messages import Context

if TYPE_CHECKING:  # a real import would put the ONNX runner's code into every kernel's key
    from stages.compile.compiler import KernelTally

EntryOf = Callable[[UOp, Any], str]  # a kernel's entry in the tuning file, given its renderer; empty if it has none
_DEVICE_GUARD = "ALLOW_DEVICE_USAGE"  # a setting that shapes no program, and that `Tensor.compile` changes for a while


def look() -> None:
    patches.LOWER_ALL.exists() or patches.LOWER_ONE.current


class _Cache:
    """A kernel's key is made from its tree as the scheduler wrote it, before any options are applied."""

    def __init__(self, context: Context, entry_of: EntryOf | None, tally: "KernelTally") -> None:
        self._tools, self._entry_of, self._tally = context.tools, entry_of, tally
        self._store = Store(context, "kernels", __name__, *(["stages.accelerate.kernels.hook"] if entry_of else []))
        self._programs: dict[str, Any] = {}
        self._is_lowering = False

    def lower_one(self, original: Callable[..., Any], tree: UOp, renderer: Any, *more: Any, **options: Any) -> Any:
        if self._is_lowering or more or options:  # these come from a search, whose many programs are not kept
            return original(tree, renderer, *more, **options)
        if not self._fetch(key := self._key(tree, renderer)):
            channel.progress(self._tally.lowered, None, "kernels")
            self._tally.lowered += 1
            self._programs[key] = self._lower(key, lambda: original(tree, renderer))
        return self._programs[key]

    def lower_all(self, original: Callable[..., UOp], linear: UOp, *more: Any, **options: Any) -> UOp:
        programs = self._programs_of(linear, lambda call, _: original(linear.replace(src=(call,))).src[0].src[0])
        calls = {call: call.replace(src=(program, *call.src[1:])) for call, program in programs.items()}
        return original(linear.replace(src=tuple(calls.get(call, call) for call in linear.src)), *more, **options)

    def lower_each(self, original: Callable[..., UOp], linear: UOp, *more: Any, **options: Any) -> UOp:
        """Lowers the kernels ahead, so that `lower_one` finds each. A search lowers other trees than these."""
        if not more and not options.get("beam"):
            self._programs_of(linear, lambda call, renderer: patches.LOWER_ONE.current(call.src[0], renderer))
        return original(linear, *more, **options)

    def _programs_of(self, linear: UOp, lower_call: Callable[[UOp, Any], Any]) -> dict[UOp, Any]:
        """Takes all of a schedule's kernels at once, so that child processes can lower some on other cores."""
        renderers = generations.kernels_to_lower(linear)
        keys = {call: self._key(call.src[0], renderer) for call, renderer in renderers.items()}
        missing = {key: call for call, key in keys.items() if not self._fetch(key)}

        def lower(key: str) -> Any:
            return self._lower(key, lambda: lower_call(missing[key], renderers[missing[key]]))

        # A GPU's driver may not survive a fork, and a search must have the device to itself.
        is_searched = any(getattr(call.src[0].arg, "beam", 0) for call in missing.values())
        may_fork = self._tools.allows_many_processes and not is_searched
        with working_ahead(list(missing), lower) if may_fork else nullcontext(missing) as ordered_keys:
            for done, key in enumerate(ordered_keys):
                channel.progress(done, len(missing), "kernels")
                self._programs[key] = lower(key)
        self._tally.lowered += len(missing)
        return {call: self._programs[key] for call, key in keys.items()}

    def _key(self, tree: UOp, renderer: Any) -> str:
        """The key covers every setting, since which of them shape a program differs from one tinygrad to the next."""
        known = helpers.ContextVar._cache
        settings = sorted((name, repr(known[name].value)) for name in known if name != _DEVICE_GUARD)
        target = getattr(renderer, "target", None) or renderer.device
        entry = self._entry_of and self._entry_of(tree, renderer)
        return self._store.key(tree.key, getattr(tree, "tag", None), type(renderer).__name__, target, settings, entry)

    def _fetch(self, key: str) -> bool:
        if key not in self._programs and (body := self._store.get(key)):
            self._programs[key] = _loads(body)
            self._tally.from_cache += 1
        return key in self._programs

    def _lower(self, key: str, lower: Callable[[], Any]) -> Any:
        """Returns the program unpickled, as a cache hit does, so that a hit and a miss give the same artifact."""
        if not (body := self._store.has(key) and self._store.get(key)):  # another process may have just stored it
            if patches.NAME_COUNTER.exists():  # tinygrad numbers kernels of one shape, so names would depend on order
                patches.NAME_COUNTER.current.clear()
            self._is_lowering = True
            try:
                with no_collections(), rewrites.remembered():
                    program = lower()
            finally:
                self._is_lowering = False
            if self._tools.device == self._tools.warp_device == "CPU" and not self._tools.cross:
                program = generations.without_instructions(program)  # an emulator or a GPU's driver may read them
            self._store.put(key, body := pickle.dumps(program))
        return _loads(body)


_loads = no_collections()(pickle.loads)


@contextmanager
def keeping_kernels(context: Context, entry_of: EntryOf | None, tally: "KernelTally") -> Iterator[None]:
    cache = _Cache(context, entry_of, tally)
    if patches.LOWER_ALL.exists():
        with patches.LOWER_ALL.wrapped(cache.lower_all):
            yield
    else:
        ahead = patches.LOWER_EACH.wrapped(cache.lower_each) if patches.LOWER_EACH.exists() else nullcontext()
        with patches.LOWER_ONE.wrapped(cache.lower_one), ahead:
            yield
