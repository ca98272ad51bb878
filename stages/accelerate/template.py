"""A template is a finished JIT that lacks only its weights. Linking puts weights into it.

It cannot depend on any weight, because its capture never saw them. Every compile ends by linking, whether its
template is new or from the cache, and so both give the same bytes.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tinygrad import Tensor
from tinygrad.device import Buffer
from tinygrad.engine import realize
from tinygrad.nn.state import get_parameters

from modelkiln_runtime.fast import streaming
from modelkiln_runtime.format import memory
from modelkiln_runtime.run import buffers
from modelkiln_runtime.run.unit import Unit
from stages.accelerate import generations, patches, pickling


def capture(unit: Unit, weights: Sequence[Buffer]) -> bytes:
    """Captures `unit.jit` in one call, while `weights` hold nothing.

    The JIT prunes the calls that do not depend on its arguments, such as those that lay weights out as textures, and
    would run them once. Those that depend on a weight are kept in the template instead, and linking runs them.
    """
    adapter, held = generations.jit_adapter(), list[Any]()
    blank = dict.fromkeys(weights)  # the buffers that linking fills
    from_weights = set(weights)  # the buffers whose content depends on a weight
    constant = set[Buffer]()  # the buffers whose content is computed now, and stored in the template

    def needs_weights(touched: Sequence[Buffer], empty: Sequence[Buffer]) -> bool:
        empty = [buffer for buffer in empty if buffer not in constant and buffer not in blank]
        if from_weights.isdisjoint(touched):
            constant.update(touched)
            for buffer in empty:
                _clear(buffer)
            return False
        from_weights.update(touched)
        blank.update(dict.fromkeys(buffer.ensure_allocated() for buffer in empty))
        return True

    def read_constant(read: Callable[..., Any], tensor: Any, *arguments: Any) -> Any:
        value = _uncaptured(read, tensor, *arguments)
        if value is not tensor and (node := tensor.uop.base).op.name == "BUFFER":  # the constant may also be an output
            constant.add(node.buffer)
        return value

    jit: Any = unit.jit
    jit.cnt = 1  # an uncaptured first call is needed only to read constants
    with (
        generations.without_metadata(),
        patches.READ_CONSTANT.wrapped(read_constant),
        adapter.holding_back(jit, needs_weights, held),
    ):
        unit.call()
    results = (
        memory.buffer_of(Tensor(result.uop.base, result.device)).base for result in get_parameters(jit.captured.ret)
    )
    blank |= dict.fromkeys(buffer for buffer in results if buffer not in constant)  # no call writes a constant again
    blank |= dict.fromkeys(adapter.free_scratch(jit, {*blank, *from_weights, *constant}))

    file = io.BytesIO()
    pickle.dump((len(weights), list(map(streaming.empty_like, blank))), file)
    pickling.dump_with_ids((jit, held), file, {buffer: index for index, buffer in enumerate(blank)})
    return file.getvalue()


def link(template: bytes, contents: Iterable[bytearray]) -> tuple[Any, list[Buffer]]:
    """Gives the JIT, which has not run yet, and its weights. `contents` yields the bytes of each weight in turn."""
    count, blank = pickle.load(file := io.BytesIO(template))
    for weight, content in zip(blank[:count], contents, strict=True):
        buffers.fill(weight, content)
    for buffer in blank[count:]:
        _clear(buffer)
    jit, held = pickling.load_with_ids(file, blank)
    generations.jit_adapter().run(held)
    return jit, blank[:count]


def _clear(buffer: Buffer) -> None:
    """Fills it with zeros. Bytes that no kernel writes would otherwise carry an earlier buffer's data into the file."""
    if not buffer.device.startswith("DISK"):
        buffers.fill(buffer, bytearray(buffer.nbytes))


def _uncaptured(read: Callable[..., Any], *arguments: Any) -> Any:
    """Suspends the capture, which would only record the work. A graph needs the values now, to compute its shapes."""
    capturing = realize.capturing[:]
    realize.capturing.clear()
    try:
        return read(*arguments)
    finally:
        realize.capturing.extend(capturing)
