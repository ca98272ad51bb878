"""Units that run as one CUDA graph over fixed buffers.

A JIT's own call spends 0.4 ms in Python, which is about what an NVIDIA GPU needs for a whole driving model. Only `load`
uses these, after the selftests. Builds and `verify` call the JIT, as forks do.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from tinygrad import Tensor

from .. import optional
from ..format import memory
from ..format.camera import nv12_layout
from ..format.devices import device_name
from ..format.signature import COMPUTE, HOST
from ..run import buffers, samples
from ..run.samples import Array
from ..run.unit import Unit
from . import cropping, cuda
from .tensors import whole_buffer_of

Size = tuple[int, int]
_MATRIX_OF = {"frame": "tfm", "big_frame": "big_tfm"}


class GraphUnit(Unit):
    """Its arguments on the host go up in one copy. A tensor that `call` is given is copied into its slot."""

    def __init__(self, plain: Unit) -> None:
        super().__init__(plain.jit, plain.signature, plain.toolchain)
        jit: Any = self.jit
        self._stream, self._results = cuda.Stream(self._device), plain.call()
        plain.wait()
        on_host = {name: spec for name, spec in self.signature.arguments.items() if spec.place == HOST}
        self._bound = self.slots | buffers.slots_in_one_buffer(on_host, self._device)
        self._buffers = {name: memory.buffer_of(slot.tensor) for name, slot in self._bound.items()}
        names = list(self.slots) if self.signature.positional else jit.captured.expected_names
        self._graph = cuda.graph_of(jit, tuple(self._bound[name].tensor.uop.base for name in names), self._device)
        self._staging = cuda.Mirror(self._stream, self._buffers[next(iter(on_host))].base) if on_host else None
        self._staged = [
            (np.ndarray(spec.size, spec.dtype, self._staging.bytes, self._buffers[name].offset), self.slots[name])
            for name, spec in on_host.items()
            if self._staging
        ]
        self._mirrors = [cuda.Mirror(self._stream, whole_buffer_of(each)) for each in self._results.values()]
        self._downloads: dict[int, Array] = {
            id(result): np.ndarray(result.shape, result.dtype.fmt, mirror.bytes)
            for result, mirror in zip(self._results.values(), self._mirrors, strict=True)
        }
        self._is_downloaded = False

    def twin(self) -> Unit:
        return quickest(super().twin())

    def call(self, tensors: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        self._under_way, self._is_downloaded = True, False
        self._stream.enter()
        for name, tensor in (tensors or {}).items():
            self._stream.copy(self._buffers[name], memory.buffer_of(tensor))
        if self._staging:
            for staged, slot in self._staged:
                staged[...] = slot.read()
            self._staging.upload()
        self._stream.launch(self._graph)
        return self._results

    def peek(self, name: str, result: Tensor) -> Array:
        if not self._is_downloaded:
            self._under_way = True
            self._stream.enter()
            for mirror in self._mirrors:
                mirror.download()
            self.wait()
            self._is_downloaded = True
        return self._downloads[id(result)]


class CroppingWarp(GraphUnit):
    """Uploads only what the warp will read of a frame, which must therefore be written with its matrix or after it."""

    def __init__(self, plain: Unit, camera: Size, model_size: Size) -> None:
        super().__init__(plain)
        self._layout, self._model_size = nv12_layout(*camera), model_size
        self._frames = {
            name: cuda.Mirror(self._stream, self._buffers[name]) for name in _MATRIX_OF if name in self.slots
        }

    def write(self, inputs: Mapping[str, Array]) -> None:
        super().write({name: value for name, value in inputs.items() if name not in self._frames})
        for name in inputs.keys() & self._frames.keys():
            frame, stride = cropping.as_rows(inputs[name], self._layout), self._layout.stride
            matrix = self.slots[_MATRIX_OF[name]].read().reshape(3, 3)
            self._stream.enter()
            for rows, columns in cropping.windows(matrix, self._layout, self._model_size):
                part, offset = frame[rows, columns], rows.start * stride + columns.start
                staged = np.ndarray(part.shape, np.uint8, self._frames[name].bytes, offset)  # with no gaps
                staged[...] = part
                self._stream.upload_rows(self._buffers[name], offset, stride, staged)


def quickest(plain: Unit, warp_sizes: tuple[Size, Size] | None = None) -> Unit:
    """The first kind of unit that proves to compute what `plain` does. A warp has its camera's and its model's size."""
    places = {plain.signature.place, *(spec.place for spec in plain.signature.arguments.values())} - {HOST}
    if plain.signature.convention or {device_name(plain.devices[place]) for place in places} != {"CUDA"}:
        return plain
    kinds: list[Callable[[], Unit]] = [partial(GraphUnit, plain)]
    if warp_sizes:
        kinds.insert(0, partial(CroppingWarp, plain, *warp_sizes))
    for kind in kinds:
        try:
            if _agree(plain, unit := kind()):
                return unit
        except Exception as error:  # another tinygrad fails in any way
            optional.report("a CUDA graph", error)
    return plain


def _agree(plain: Unit, unit: Unit) -> bool:
    """Bit for bit, from arrays and from a tensor. Each input differs from the last, so no stale buffer can pass."""
    sample = samples.sample(plain.signature)
    rolled = {name: np.roll(value, 1) for name, value in sample.items()}  # for such a matrix, nothing is cropped
    first = [name for name, spec in plain.signature.arguments.items() if spec.place != HOST][:1]
    expected = [_outcome(plain, each, {}) for each in (rolled, sample, sample | {name: rolled[name] for name in first})]
    if expected[0][0] == expected[1][0] or [_outcome(unit, each, {}) for each in (rolled, sample)] != expected[:2]:
        return False
    arrays = {name: value for name, value in sample.items() if name not in first}
    return _outcome(unit, arrays, {name: plain.slots[name].tensor for name in first}) == expected[2]


def _outcome(unit: Unit, arrays: Mapping[str, Array], tensors: Mapping[str, Tensor]) -> tuple[str, str]:
    """Digests of the outputs, and of the arguments that a call may update."""
    unit.write(arrays)
    outputs = {name: unit.peek(name, result) for name, result in unit.call(tensors).items()}
    kept = {name: unit.slots[name].read() for name, spec in unit.signature.arguments.items() if spec.place == COMPUTE}
    return samples.digest(outputs), samples.digest(kept)
