"""A TinyJit together with the tensors that it is called with."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from tinygrad import Device, Tensor

from ..errors import ReleaseError
from ..format.signature import COMPUTE, HOST, WARP, Signature
from ..format.toolchain import Toolchain
from . import buffers, samples
from .caller import Caller
from .samples import Array


class Unit:
    def __init__(self, jit: Callable[..., Any], signature: Signature, toolchain: Toolchain) -> None:
        self.jit, self.signature, self.toolchain = jit, signature, toolchain
        self.devices = {COMPUTE: toolchain.device, WARP: toolchain.warp_device, HOST: "NPY"}
        self._device = self.devices[signature.place]
        self._under_way = False
        self._windows: dict[str, tuple[Tensor, Array | None]] = {}

    @cached_property
    def _caller(self) -> Caller | None:
        convention = self.signature.convention
        return Caller(self.signature, convention, self.devices) if convention else None

    @cached_property
    def slots(self) -> dict[str, buffers.Slot]:
        if self._caller:
            return self._caller.slots
        return {name: buffers.Slot(spec, self.devices[spec.place]) for name, spec in self.signature.arguments.items()}

    @property
    def arguments(self) -> dict[str, Tensor]:
        return {name: slot.tensor for name, slot in self.slots.items()}

    def twin(self) -> "Unit":
        """The same JIT, with arguments of its own."""
        return Unit(self.jit, self.signature, self.toolchain)

    def write(self, inputs: Mapping[str, Array]) -> None:
        self.wait()
        for name, value in inputs.items():
            self.slots[name].write(value)

    def call(self, tensors: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Runs on what was last written, or on `tensors` where given. The next call overwrites the result."""
        if self._caller:
            if self._caller.blocks:  # it writes these, and the last call may still read them
                self.wait()
            self._under_way = True
            return self._caller.call(self.jit, tensors or {})
        arguments = self.arguments | dict(tensors or {})
        self._under_way = True
        result = self.jit(*arguments.values()) if self.signature.positional else self.jit(**arguments)
        if isinstance(result, dict):
            return result
        results = result if isinstance(result, tuple) else (result,)
        if len(results) != len(self.signature.outputs):
            raise ReleaseError(f"the unit gave {len(results)} outputs, not {len(self.signature.outputs)}: rebuild it")
        return dict(zip(self.signature.outputs, results, strict=True))

    def wait(self) -> None:
        """Waits until the last call has ended."""
        if self._under_way:
            Device[self._device].synchronize()
            self._under_way = False

    def peek(self, name: str, result: Tensor) -> Array:
        """One of the last call's results, until the next call. On a CPU, that takes no copy."""
        self.wait()
        known, window = self._windows.get(name, (None, None))
        if known is not result:  # a captured JIT returns the same tensors every time
            window = buffers.window_on(result)
            self._windows[name] = (result, window)
        return buffers.read(result) if window is None else window

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        self.write({name: value for name, value in inputs.items() if name in self.slots})
        return {name: buffers.read(tensor) for name, tensor in self.call().items()}

    def selftest(self) -> str:
        return samples.digest(self.run(samples.sample(self.signature)))
