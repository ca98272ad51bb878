"""The adapters for what generations of tinygrad do differently. Each is chosen by what the tree has.

Until April 2026 a JIT is a list of `ExecItem`s, each a program and its buffers. Since then it is a graph of call nodes.
After 0.14 that graph holds no buffers: an EXTERN node stands for one that the JIT keeps beside the graph, and an ALLOC
node for scratch memory. tinygrad's `link_linear` binds both before the first run.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

from tinygrad import Context, Device, helpers
from tinygrad.device import Buffer
from tinygrad.engine import jit as tinygrad_jit
from tinygrad.engine import realize
from tinygrad.uop.ops import Ops, UOp

from stages.accelerate import patches
from stages.accelerate.jit_calls import items_of
from stages.accelerate.patches import Patch

_UNIQUE = getattr(Ops, "UNIQUE", None)
_PARAMETERS = ("PARAM", "DEFINE_GLOBAL", "DEFINE_VAR")

# A one-time call does not depend on the JIT's arguments, so tinygrad runs it only during the capture. This function
# takes all of such a call's buffers, and those that are still empty. It says whether the call needs the weights.
NeedsWeights = Callable[[Sequence[Buffer], Sequence[Buffer]], bool]


class JitAdapter(Protocol):
    """What relinking needs to do with a JIT's calls."""

    def holding_back(self, jit: Any, needs_weights: NeedsWeights, held: list[Any]) -> AbstractContextManager[None]:
        """During a capture, appends the one-time calls that need the weights to `held`, and does not run them."""

    def run(self, held: Sequence[Any]) -> None:
        """Runs the calls that were held back."""

    def free_scratch(self, jit: Any, kept: set[Buffer]) -> list[Buffer]:
        """Frees the buffers that every run overwrites, except `kept`. Returns those that must stay allocated."""


class _GraphJit:
    def __init__(self) -> None:
        # For three days of April 2026 there was no such function, and calls were compiled only as they ran.
        found = Patch("tinygrad.codegen.compile:compile_linear", "tinygrad.engine.realize:compile_linear")
        self._compile = found.current if found.exists() else None

    @contextmanager
    def holding_back(self, jit: Any, needs_weights: NeedsWeights, held: list[Any]) -> Iterator[None]:
        def prune(original: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
            kept, once = original(*arguments)
            now: list[Any] = []
            later: list[Any] = []
            for call in once.src:
                nodes = (node for argument in call.src[1:] for node in argument.toposort())
                buffers = [node.buffer for node in nodes if node.op.name == "BUFFER"]
                empty = [buffer for buffer in buffers if not buffer.is_allocated()]
                (later if needs_weights(buffers, empty) else now).append(call)
            linear = once.replace(src=tuple(later))
            held.append(self._compile(linear) if self._compile else linear)
            return kept, once.replace(src=tuple(now))

        # A capture ends by linking and running the JIT. Either would allocate scratch memory, which is then pickled.
        with patches.PRUNE.wrapped(prune), patches.RUN_CAPTURED.replaced(lambda captured, *_: captured.ret):
            yield

    def run(self, held: Sequence[Any]) -> None:
        link = getattr(realize, "link_linear", lambda linear: linear)
        for linear in held:
            realize.run_linear(link(linear), jit=bool(self._compile))

    def free_scratch(self, jit: Any, kept: set[Buffer]) -> list[Buffer]:
        return []


class _ListJit:
    @contextmanager
    def holding_back(self, jit: Any, needs_weights: NeedsWeights, held: list[Any]) -> Iterator[None]:
        def run(original: Callable[..., Any], item: Any, *arguments: Any, **options: Any) -> Any:
            is_one_time = options.get("jit") and jit.captured is None
            if is_one_time and needs_weights([buffer.base for buffer in item.bufs], self._written(item)):
                return held.append(item)
            return original(item, *arguments, **options)

        with patches.RUN_ITEM.wrapped(run):
            yield

    def run(self, held: Sequence[Any]) -> None:
        for item in held:
            item.run({})

    def free_scratch(self, jit: Any, kept: set[Buffer]) -> list[Buffer]:
        items = list(items_of(jit.captured.jit_cache))
        scratch = dict.fromkeys(buffer for item in items for buffer in self._written(item) if buffer not in kept)
        if batches := [item.prg for item in jit.captured.jit_cache if hasattr(item.prg, "jit_cache")]:
            # In April 2026 a batch is pickled whole, with the capture's arguments, and needs addresses as it loads.
            arguments = (batch.jit_cache[item].bufs[place] for batch in batches for item, place in batch.input_replace)
            return [*scratch, *(buffer.base for buffer in filter(None, arguments) if buffer.device != "NPY")]
        views = {buffer for item in items for buffer in filter(None, item.bufs) if buffer.base is not buffer}
        for buffer in (*(view for view in views if view.base in scratch), *scratch):
            if hasattr(buffer, "_buf"):
                buffer.deallocate()
        return []

    def _written(self, item: Any) -> list[Buffer]:
        """Gives the buffers that the item writes. It leaves out the JIT's own arguments, which are None."""
        return [buffer.base for buffer in filter(None, vars(tinygrad_jit)["get_out_buffers_for_ei"](item))]


def jit_adapter() -> JitAdapter:
    return _ListJit() if patches.RUN_ITEM.exists() and not hasattr(tinygrad_jit, "run_linear") else _GraphJit()


def without_metadata() -> AbstractContextManager[Any]:
    """Up to 0.14, tinygrad notes which Tensor method made each node, and pickles those notes."""
    return Context(TRACEMETA=0) if hasattr(helpers, "TRACEMETA") else nullcontext()


def kernels_to_lower(linear: UOp) -> dict[UOp, Any]:
    """Gives each call whose kernel has yet to be lowered, with the renderer of its device.

    After 0.14, tinygrad forbids opening a device while it compiles, and has a way to the renderer that opens none.
    A call with `hcq` there is the host's program that feeds a GPU, which has another renderer and is left to tinygrad.
    """
    renderer_for = getattr(Device, "renderer_for", lambda device: Device[device].renderer)
    return {
        call: renderer_for(call.device)
        for call in linear.src
        if call.src[0].op is Ops.SINK and isinstance(call.device, str) and getattr(call.arg, "hcq", None) is None
    }


def renumbered(node: UOp, number: object) -> Any:
    """Gives the node's argument, in which a buffer's number is replaced by `number`.

    Until July 2026 that number is a UNIQUE node of its own.
    """
    if node.op is _UNIQUE:
        return number
    if node.op.name in ("BUFFER", "ALLOC") and hasattr(node.arg, "slot") and node.arg.device is not None:
        return dataclasses.replace(node.arg, slot=number)
    return node.arg


def without_instructions(program: Any) -> Any:
    """Drops the nodes that a program was rendered from, and keeps its source, binary, parameters and estimates.

    Those nodes are nearly all of a pickle's objects, and whatever loads or first calls a JIT walks through them.
    """
    if type(program) is not UOp:
        bare = copy.copy(program)
        vars(bare).update(estimates=program.estimates, uops=None)
        return bare
    (linear,) = (part for part in program.src if part.op.name == "LINEAR")
    if any(node.op.name == "CALL" for node in linear.src):  # tinygrad finds there the programs that this one calls
        return program
    parameters = tuple(node for node in linear.src if node.op.name in _PARAMETERS)
    emptied = {part: part.replace(src=parameters) for part in (program.src[0], linear)}
    return program.replace(src=tuple(emptied.get(part, part) for part in program.src))
