"""Calls a JIT in a fork's convention, with tensors that lie in memory as that fork's do."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from tinygrad import Tensor

from ..format.signature import BUFFERS, HOST, OUTPUT_BUFFERS, TENSOR, Convention, Signature
from . import buffers
from .buffers import Slot


class Caller:
    """`slots` has every argument by our name. A state's slot is always the one that the next call will read."""

    def __init__(self, signature: Signature, convention: Convention, devices: Mapping[str, str]) -> None:
        self._signature, self._convention = signature, convention
        gathered = {part for block in convention.blocks.values() for part in block.parts}
        self._apart = [name for name in signature.arguments if name not in gathered]
        passed = {name: signature.arguments[name] for name in self._apart} | convention.blocks
        viewed = {name: passed[name] for name in convention.views}
        slots = buffers.slots_in_one_buffer(viewed, devices[passed[convention.views[0]].place]) if viewed else {}
        slots |= {name: Slot(spec, devices[spec.place]) for name, spec in passed.items() if name not in slots}
        self.blocks = {name: slots.pop(name) for name in convention.blocks}
        self.slots = slots | {name: Slot(signature.arguments[name], devices[HOST]) for name in gathered}
        self._outputs: dict[str, Tensor] = {}
        self._spares: dict[str, Slot] = {}
        for name, spec in signature.outputs.items() if convention.results == BUFFERS else ():
            self._outputs[name] = Slot(spec, devices[signature.place]).tensor
        for state in convention.successors:
            own = self.slots[state]
            self._spares[state] = own.alias() if self._outputs else Slot(own.spec, devices[signature.place])

    def call(self, jit: Callable[..., Any], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`tensors` take the place of those slots."""
        convention = self._convention
        for name, block in convention.blocks.items():
            parts = [np.frombuffer(self.slots[part].read(), np.uint8) for part in block.parts]
            self.blocks[name].write(np.concatenate(parts).view(block.dtype))
        passed: dict[str, Any] = {name: tensors.get(name, self.slots[name].tensor) for name in self._apart}
        passed |= {name: slot.tensor for name, slot in self.blocks.items()}
        if convention.order:
            return self._outputs_of(jit(*(passed[name] for name in convention.order)))
        passed = convention.renamed(passed)
        successors = {convention.successors[state]: slot.tensor for state, slot in self._spares.items()}
        if self._outputs:
            jit(**passed, **{OUTPUT_BUFFERS: convention.renamed(self._outputs) | successors})
            return dict(self._outputs)
        result = jit(**passed, **successors)
        for state, spare in self._spares.items():
            self.slots[state], self._spares[state] = spare, self.slots[state]
        return self._outputs_of(result)

    def _outputs_of(self, result: Any) -> dict[str, Tensor]:
        names = self._convention.returns or self._signature.outputs
        results = dict(zip(names, [result] if self._convention.results == TENSOR else result, strict=True))
        for state in results.keys() & self.slots.keys():
            tensor, slot = results.pop(state), self.slots[state]
            if tensor is not slot.tensor:
                self.slots[state] = Slot(slot.spec, str(tensor.device), tensor)
        return results
