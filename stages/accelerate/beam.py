"""tinygrad's own search, one kernel at a time, and the replay of what it found.

With JITBEAM, tinygrad searches every kernel in every build, and finds other options each time. Here `tune` searches the
slowest kernels once. A build gives those their stored options, leaves the rest alone, and times nothing.
"""

import dataclasses
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tinygrad
from tinygrad import helpers
from tinygrad.uop.ops import KernelInfo, UOp

from stages.accelerate import generations, patches
from stages.accelerate.option_text import kernel_key, options_from_text, options_to_text
from stages.protocol.machine import cores
from stages.protocol.messages import Context

_WIDTH = 2  # as in JITBEAM=2
_meeting: list[Callable[[UOp, Any, Any], None]] = []  # each is told of a kernel, its renderer and its program


def look() -> None:
    patches.LOWER_ONE.current, patches.NEXT_OPTIONS.current, patches.TIME_CANDIDATE.current  # noqa: B018
    KernelInfo(opts_to_apply=options_from_text("UPCAST:0:4"))


def _is_open(tree: UOp) -> bool:
    """False for a kernel that is written already, has its options, or is searched by the target's own BEAM."""
    is_decided = getattr(tree.arg, "opts_to_apply", None) is not None or bool(getattr(tree.arg, "beam", 0))
    return tree.op.name == "SINK" and getattr(tree, "tag", None) is None and not is_decided


def replaying(found: Mapping[str, str]) -> AbstractContextManager[None]:
    """Meanwhile, each kernel that `found` has gets those options. They become part of its tree, and so of its key."""
    if not found and not _meeting:
        return nullcontext()

    def with_options(tree: UOp) -> UOp:
        if not _is_open(tree) or not (text := found.get(kernel_key(tree))):
            return tree
        return tree.replace(arg=dataclasses.replace(tree.arg or KernelInfo(), opts_to_apply=options_from_text(text)))

    def tell(tree: UOp, renderer: Any, program: Any) -> None:
        for listener in _meeting if _is_open(tree) else ():
            listener(tree, renderer, program)

    def lower_one(original: Callable[..., Any], tree: UOp, renderer: Any, *more: Any, **options: Any) -> Any:
        program = original(with_options(tree), renderer, *more, **options)
        tell(tree, renderer, program)
        return program

    def lower_all(original: Callable[..., UOp], linear: UOp, *more: Any, **options: Any) -> UOp:
        renderers = generations.kernels_to_lower(linear)
        calls = {call: call.replace(src=(with_options(call.src[0]), *call.src[1:])) for call in renderers}
        lowered = original(linear.replace(src=tuple(calls.get(call, call) for call in linear.src)), *more, **options)
        for call, compiled in zip(linear.src, lowered.src, strict=True):
            if call in renderers:
                tell(call.src[0], renderers[call], compiled.src[0])
        return lowered

    return patches.LOWER_ALL.wrapped(lower_all) if patches.LOWER_ALL.exists() else patches.LOWER_ONE.wrapped(lower_one)


@dataclass(frozen=True)
class Found:
    options: str
    default_seconds: float
    seconds: float
    is_whole: bool  # the search ended by itself, and not at the deadline


class _TimeIsUp(BaseException):
    """tinygrad's search goes on after some Exceptions."""


def _info(program: Any) -> Any:
    """Gives what holds a program's name and options. Until April 2026 a program is a ProgramSpec, and since a node."""
    return program.src[0].arg if type(program) is UOp else program


class Search:
    """Make it before tinygrad lowers anything, which may start the worker processes that a search compiles in."""

    def __init__(self, context: Context) -> None:
        self._kernels: dict[str, tuple[UOp, Any, Any]] = {}
        # A worker is a new Python, which would otherwise import whichever tinygrad is installed.
        (folder := context.scratch / "workers").mkdir()
        (folder / "tinygrad").symlink_to(Path(tinygrad.__file__).parent)
        sys.path.insert(0, str(folder))
        os.environ.setdefault("BEAM_MAX_TASKS_PER_CHILD", "256")
        # Workers lack our repairs of textures, and beside two cores they cost more than they save.
        workers = cores() if cores() > 2 and context.tools.env.get("IMAGE", "0") == "0" else 0
        os.environ["PARALLEL"] = context.tools.env.get("PARALLEL", str(workers))

    @contextmanager
    def meeting(self) -> Iterator[set[str]]:
        """Yields a set, which gets the hash of each kernel that is compiled meanwhile."""
        met: set[str] = set()

        def note(tree: UOp, renderer: Any, program: Any) -> None:
            met.add(key := kernel_key(tree))
            self._kernels[key] = tree, renderer, program

        _meeting.append(note)
        try:
            yield met
        finally:
            _meeting.remove(note)

    def name_of(self, key: str) -> str:
        return str(helpers.ansistrip(_info(self._kernels[key][2]).name))

    def search(self, key: str, deadline: float) -> Found:
        tree, renderer, program = self._kernels[key]
        default = tuple(_info(program).applied_opts or ())

        def only_the_default(kernel: Any, **options: Any) -> dict[int, Any]:
            if kernel.applied_opts:
                return {}
            kernel = kernel.copy()
            for option in default:
                kernel.apply_opt(option)
            return {0: kernel}

        with patches.NEXT_OPTIONS.replaced(only_the_default):
            baseline, _ = _timed(tree, renderer, math.inf)
        times, is_whole = _timed(tree, renderer, deadline)
        best = min(times, key=times.__getitem__, default=default)
        return Found(options_to_text(best), baseline.get(default, 0), times.get(best, math.inf), is_whole)


def _timed(tree: UOp, renderer: Any, deadline: float) -> tuple[dict[tuple[Any, ...], float], bool]:
    """Runs tinygrad's search. Gives the seconds of each choice of options that it tried, and whether it ended."""
    times = {}

    def timing(original: Callable[..., list[float]], program: Any, *more: Any, **options: Any) -> list[float]:
        if time.monotonic() > deadline:
            raise _TimeIsUp
        times[tuple(_info(program).applied_opts or ())] = min(seconds := original(program, *more, **options))
        return seconds

    if hasattr(tree.arg, "beam"):
        tree = tree.replace(arg=dataclasses.replace(tree.arg, beam=_WIDTH))
    # Since August 2026 tinygrad reads PARALLEL at import.
    workers = {"PARALLEL": int(os.environ["PARALLEL"])} if hasattr(helpers, "PARALLEL") else {}
    with suppress(_TimeIsUp), patches.TIME_CANDIDATE.wrapped(timing), tinygrad.Context(BEAM=_WIDTH, **workers):
        patches.LOWER_ONE.current(tree, renderer)
        return times, True
    return times, False
