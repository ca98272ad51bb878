"""The reference for a fused model: the source ONNX files, with a history that uses no queues."""

from collections.abc import Mapping

import numpy as np

from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.signature import HOST, PACKED, Argument, Signature
from modelkiln_runtime.run.samples import Array
from stages.reference.expected import Arrays
from stages.reference.history import History
from stages.reference.network import Noise, Reference, Traits


def unpacked_arguments(signature: Signature) -> dict[str, Argument]:
    """Forks pack the small inputs in orders of their own, so a sample holds each by its name."""
    arguments = {name: spec for name, spec in signature.arguments.items() if name != PACKED}
    return arguments | {name: Argument((size,), "float32", HOST) for name, size in signature.packed.items()}


def unpacked(signature: Signature, inputs: Mapping[str, Array]) -> Arrays:
    parts = np.split(inputs[PACKED], np.cumsum(list(signature.packed.values()))[:-1]) if signature.packed else []
    return {name: inputs[name] for name in inputs if name != PACKED} | dict(zip(signature.packed, parts, strict=True))


class FusedModelReference:
    """Computes one frame. The result holds each component's output, each state and the queue of features, by name."""

    def __init__(self, wiring: Wiring, references: Mapping[str, Reference]) -> None:
        self._wiring, self._references = wiring, references

    @property
    def traits(self) -> Traits:
        parts = [reference.traits for reference in self._references.values()]
        return Traits(
            half=any(each.half for each in parts),
            single=any(each.single for each in parts),
            clamps=any(each.clamps for each in parts),
            jumps=max((each.jumps for each in parts), key=lambda jumps: jumps.value),
            size=sum(each.size for each in parts),
            wide_states=frozenset[str]().union(*(each.wide_states for each in parts)),
        )

    def __call__(
        self,
        inputs: Mapping[str, Array],
        added: Noise | None = None,
        draw: int = 0,
        slip: Mapping[str, int] | None = None,
    ) -> Arrays:
        wiring, history = self._wiring, self._history(inputs)
        outputs = self.advance(history, inputs, added, draw, slip)[1]
        feeds = {queue.name: queue.feeds for queue in wiring.queues}
        return outputs | ({"feat_q": history.queue(feeds["feat_q"])} if wiring.features else {})

    def fed(self, inputs: Mapping[str, Array]) -> Arrays:
        """What the networks are given in that frame."""
        return self.advance(self._history(inputs), inputs)[0]

    def _history(self, inputs: Mapping[str, Array]) -> History:
        history = History.of(self._wiring)
        history.past |= {str(history.series_of(queue.feeds)): [*inputs[queue.name]] for queue in self._wiring.queues}
        return history

    def advance(
        self,
        history: History,
        inputs: Mapping[str, Array],
        added: Noise | None = None,
        draw: int = 0,
        slip: Mapping[str, int] | None = None,
    ) -> tuple[Arrays, Arrays]:
        """Adds a frame to the history. Returns what the networks were given, and their outputs and next states."""
        wiring, past = self._wiring, history.past
        given = {name: inputs[name].reshape(spec.shape) for name, spec in wiring.inputs.items() if self._is_given(name)}
        for series, picture in zip(("road", "wide"), inputs["warped"], strict=False):
            past[series].append(picture)
        past["pulse"].append(inputs.get(wiring.desire or "", np.zeros(0)))
        span = slice(*wiring.features or (0, 0))
        past["features"].append(np.zeros(span.stop - span.start, np.float32))  # until they are computed
        outputs, fed = {}, {}
        for name, interface in wiring.interfaces.items():
            fed = {"new_img": inputs["warped"], **given, **history.inputs(slip)}
            results = self._references[name](fed, added, draw)
            outputs[name] = results[interface.main_output].reshape(1, -1)
            if len(outputs) == 1:
                past["features"][-1] = outputs[name][0, span]
            outputs |= {state: results[successor] for state, successor in wiring.states.items()}
        return fed, outputs

    def series_of(self, name: str) -> str | None:
        return History.of(self._wiring).series_of(name)

    def _is_given(self, name: str) -> bool:
        return name != "new_img" and not self.series_of(name)
