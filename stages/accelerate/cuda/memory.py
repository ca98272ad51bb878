"""The tensors that take the place of a tape's values, and where in memory those lie that have been stored."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from tinygrad import Tensor

from stages.accelerate.cuda import views
from stages.accelerate.cuda.elementwise import Chain
from stages.accelerate.cuda.kernel import Gpu, Kernel
from stages.accelerate.cuda.tape import Call, Value
from stages.accelerate.cuda.views import View


class Memory:
    """A view's buffer is a weight, a kernel's result or a fresh copy, so it starts at an aligned address.

    `fused` are the calls that our kernels compute, and `launch` gives a kernel's results.
    """

    def __init__(
        self,
        inputs: Collection[Value],
        fused: Collection[Call],
        device: str,
        gpu: Gpu,
        launch: Callable[[Kernel], Tensor],
    ) -> None:
        self._inputs, self._fused, self._device, self._gpu, self._launch = inputs, fused, device, gpu, launch
        self._tensors: dict[Value, Tensor] = {}
        self._views: dict[Value, View] = {}
        self._after_a_layer: set[Value] = set()  # what depends on a kernel of ours, and so may have its channels last

    def tensor(self, value: Value) -> Tensor:
        assert value.call not in self._fused or value in self._tensors, "a kernel does not store what it passes on"
        return self._tensors.get(value, value.plain)

    def view(self, value: Value) -> View | None:
        """None if the value is not in memory yet. An input counts as such, since it may start at any address."""
        is_weight = value.call is None and value not in self._inputs and value.type and value.number is None
        if is_weight and value not in self._views:
            self._views[value] = View.dense(value.plain.contiguous(), value.type, value.shape)
        return self._views.get(value)

    def compute(self, value: Value, place: View, kernel: Kernel) -> None:
        self._keep(value, replace(place, buffer=self._launch(kernel)))
        self._after_a_layer.add(value)

    def _keep(self, value: Value, view: View) -> View:
        """Notes that the value is all of the view's buffer."""
        stored = view.buffer.reshape([view.shape[axis] for axis in view.order])
        self._tensors[value] = stored.permute(_inverse(view.order)) if view.shape else stored
        self._views[value] = view
        return view

    def leave_to_tinygrad(self, call: Call) -> None:
        """Builds the call's results from tinygrad's lazy operations. If it only rearranges, they also get views."""
        result = call.outputs[0]
        if not self._after_a_layer.isdisjoint(call.values):
            self._after_a_layer.update(call.outputs)
        if call.operator == "Contiguous" and result.type and all(result.shape):
            # A value that has a view is not stored again. tinygrad is slow to put an input's channels last, so that
            # is stored as it was before the Transpose, and a copy of ours turns it.
            turning = None if result in self._after_a_layer else call.inputs[0].call
            order = turning.attributes.get("perm") if turning and turning.operator == "Transpose" else None
            self.stored(call.inputs[0], order and _inverse(order))
            self._tensors[result] = self.tensor(call.inputs[0])
        elif any(value in self._tensors for value in call.values):
            self._tensors |= call.repeated(self.tensor)
        first = self.view(call.inputs[0]) if call.values and call.inputs[0] is call.values[0] else None
        for value, view in zip(call.outputs, views.through(call, first) if first else (), strict=False):
            if view:
                self._views[value] = view

    def stored(self, value: Value, order: Sequence[int] | None = None) -> View:
        """The value's view. If it has none yet, tinygrad stores it, with its axes in this order."""
        if view := self.view(value):
            return view
        order = range(len(value.shape)) if order is None else order
        return self._keep(value, View.dense(self._copy(self.tensor(value), order), value.type, value.shape, order))

    def laid_out(self, value: Value, shape: Sequence[int], order: Sequence[int], width: int = 1) -> View:
        """The value in `shape`, with its axes put in `order`. The last one then runs aligned to `width` elements."""
        if not self.view(value) and tuple(shape) == value.shape and value in self._after_a_layer:
            self.stored(value, order)
        if not (view := self.stored(value).reshaped(shape)):
            view = View.dense(self._copy(self.tensor(value), range(len(value.shape))), value.type, shape)
        if (view := view.permuted(order)).is_aligned(width):
            return view
        padded = (*view.shape[:-1], view.shape[-1] + -view.shape[-1] % width)
        (kernel := Kernel(self._gpu, value.type, math.prod(padded), Chain())).copy(view, padded[-1])
        return replace(View.dense(self._launch(kernel), value.type, padded), shape=view.shape)

    def _copy(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        flat = (tensor.permute(tuple(order)) if order else tensor).reshape(-1)
        return Tensor.empty(flat.shape, dtype=flat.dtype, device=self._device).assign(flat)


def _inverse(order: Sequence[int]) -> list[int]:
    return [list(order).index(axis) for axis in range(len(order))]
