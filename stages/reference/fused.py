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
        )

    def __call__(
        self,
        inputs: Mapping[str, Array],
        added: Noise | None = None,
        draw: int = 0,
        slip: Mapping[str, int] | None = None,
    ) -> Arrays:
        wiring, history = self._wiring, self._history(inputs)
        given = {name: inputs[name].reshape(spec.shape) for name, spec in wiring.inputs.items() if self._is_given(name)}
        outputs = {}
        for name, interface in wiring.interfaces.items():
            results = self._references[name](
                {"new_img": inputs["warped"], **given, **history.inputs(slip)}, added, draw
            )
            outputs[name] = results[interface.main_output].reshape(1, -1)
            if len(outputs) == 1 and wiring.features:
                history.past["features"][-1] = outputs[name][0, slice(*wiring.features)]
            outputs |= {state: results[successor] for state, successor in wiring.states.items()}
        feeds = {queue.name: queue.feeds for queue in wiring.queues}
        return outputs | ({"feat_q": history.queue(feeds["feat_q"])} if wiring.features else {})

    def series_of(self, name: str) -> str | None:
        return History.of(self._wiring).series_of(name)

    def _is_given(self, name: str) -> bool:
        return name != "new_img" and not self.series_of(name)

    def _history(self, inputs: Mapping[str, Array]) -> History:
        """Builds the history from the queues' rows and this frame.

        This frame's features are zeros until they are computed.
        """
        history = History.of(self._wiring)
        newest = {
            "road": inputs["warped"][0],
            "wide": inputs["warped"][1],
            "pulse": inputs.get(self._wiring.desire or ""),
        }
        for queue in self._wiring.queues:
            series, rows = str(history.series_of(queue.feeds)), inputs[queue.name]
            row = newest.get(series)
            history.past[series] = [*rows, np.zeros_like(rows[0]) if row is None else row]
        return history
