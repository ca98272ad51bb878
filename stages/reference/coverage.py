"""Measures how much of a network its samples switch on. A fault in a part that stays off would pass parity."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.manifest import Coverage
from modelkiln_runtime.run.samples import Array
from stages.onnx_io.shape_analysis import varying_values
from stages.reference import cores
from stages.reference.expected import DECLARED, HALF, Arrays, Expected
from stages.reference.inputs import Sample
from stages.reference.network import Reference
from stages.reference.rewriting import NodeRewriter

_LAYERS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
ACTIVATIONS = {
    *("Celu", "Clip", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu", "QuickGelu", "Relu"),
    *("Selu", "Sigmoid", "Softplus", "Softsign", "Tanh", "ThresholdedRelu"),
}
# These can shut a channel, as can a gate, which is a product of two values.
_SWITCHES = {*ACTIVATIONS, "BiasGelu", "FastGelu", "Max", "Min", "Where"}
_LOSE_THE_CHANNELS = ("Einsum", "Flatten", "Gemm", "MatMul", "Reshape", "Transpose")
_FAINT = 0.1  # a channel is off if it moves by less than this share of what is usual in its activation
_MOST_WORK = 1 << 32  # the runs that look for unreached layers, times the model's size
_HUGE, _FEW_TRIES = 1 << 28, 4  # one run of a larger model can take many seconds, and the twin covers its layers
_MOST_NAMED = 100

Activity = list[Array]  # for each activation, its channels' means and mean squares in one sample


class Watch:
    """Runs a network with its activations in view, and with a way to silence each layer."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._axes: dict[str, int] = {}  # for each activation, the axis of its channels
        self._factors: dict[str, str] = {}  # for each layer's result, the input that it is multiplied by
        self._next: dict[str, frozenset[str]] = {}  # for each value, the first layers and outputs that it flows into
        self._outputs: list[str] = []
        self._activities: list[Callable[[], Activity]] = []
        self._first_tries: dict[str, Callable[[], Arrays | None]] = {}
        self._run = reference.altered(self._instrument)

    def _instrument(self, graph: GraphProto, floats: set[str]) -> None:
        varying, outputs = varying_values(graph), self._outputs
        outputs += (value.name for value in graph.output)
        writer, images = NodeRewriter(graph, "coverage"), set[str]()
        nodes = [node for node in writer.nodes if node.output[0] in varying and node.output[0] in floats]
        layers = {node.output[0] for node in nodes if node.op_type in _LAYERS and not varying.issuperset(node.input)}
        self._next = {name: frozenset([""]) for name in outputs}
        for node in reversed(writer.nodes):
            later = frozenset[str]().union(*(self._next.get(name, ()) for name in node.output))
            for name in node.input:
                self._next[name] = self._next.get(name, frozenset()) | (layers.intersection(node.output) or later)
        for node in nodes:
            if "Conv" in node.op_type or (images.intersection(node.input) and node.op_type not in _LOSE_THE_CHANNELS):
                images.update(node.output)
            if _is_switch(node, varying) and self._next.get(node.output[0]):
                self._axes[node.output[0]] = 1 if node.output[0] in images else -1
        graph.output.extend(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in self._axes if name not in outputs
        )
        for node in writer.nodes:
            if (result := node.output[0]) not in layers or not self._next.get(result):
                writer.keep(node)
                continue
            node.output[0], self._factors[result] = writer.name(), writer.name()
            graph.input.append(helper.make_tensor_value_info(self._factors[result], TensorProto.FLOAT, ()))
            writer.keep(node)
            writer.add("Mul", node.output[0], self._factors[result], output=result)

    def _values(self, inputs: Mapping[str, Array], wanted: Sequence[str], silent: str = "") -> list[Array]:
        factors = {factor: np.array(layer != silent, np.float32) for layer, factor in self._factors.items()}
        return self._run(inputs, factors, wanted) if wanted else []

    def wakes(self, samples: Sequence[Mapping[str, Array]]) -> Array:
        """Returns, for each sample and each channel, whether the channel clearly leaves its usual value."""
        runs = [partial(self._activity, inputs) for inputs in samples]
        return _awake(list(cores.results(runs, self._reference.traits.size, "runs for coverage")))

    def _activity(self, inputs: Mapping[str, Array]) -> Activity:
        values = (
            np.atleast_2d(np.nan_to_num(each, posinf=0, neginf=0)) for each in self._values(inputs, [*self._axes])
        )
        channels = (np.moveaxis(each, axis, 0) for each, axis in zip(values, self._axes.values(), strict=True))
        rows = (each.reshape(len(each), each[:1].size or 1).astype(np.float64) for each in channels)
        return [np.stack([each.mean(1), np.square(each).mean(1)]) for each in rows]

    def begin(self, samples: Sequence[Sample]) -> None:
        """Begins the runs that `coverage` will want for these samples.

        Most layers show on the first sample, so those that no earlier layer can vouch for are tried on it.
        """
        usual, size = [each for each in samples if not each.optional], self._reference.traits.size
        vouched = {name for layer in self._factors if len(self._next[layer]) == 1 for name in self._next[layer]}
        self._activities = [cores.as_filler(partial(self._activity, each.inputs), size) for each in usual]
        for layer in [layer for layer in self._factors if layer not in vouched][: self._most_tries]:
            self._first_tries[layer] = cores.as_filler(partial(self._without, layer, usual[0].inputs), size)

    def coverage(self, samples: Sequence[Expected]) -> Coverage:
        """Takes what was expected of the samples that `begin` was given."""
        judged = sorted((x for x in samples if x.allowed.keys() >= {HALF, DECLARED}), key=lambda x: x.optional)
        reached, unreached, runs = set[str](), list[str](), self._most_tries
        on = _awake([activity() for activity in self._activities]).any(0)
        for layer in self._factors:
            if layer not in reached and runs > 0:
                tries: list[Callable[[], Arrays | None]] = [partial(self._without, layer, x.inputs) for x in judged]
                tries[0] = self._first_tries.get(layer, tries[0])
                at = next((at for at, run in enumerate(tries) if _fails_parity(run(), judged[at])), None)
                runs -= len(judged) if at is None else at + 1
                unreached += [layer] * (at is None)
                reached |= set() if at is None else {layer}
            if layer in reached and len(self._next[layer]) == 1:  # its effect can only have passed through that one
                reached |= self._next[layer] - {""}
        names = tuple(map(self._reference.writer_of, unreached[:_MOST_NAMED]))
        return Coverage(on.size, int(on.sum()), len(self._factors), len(reached), names)

    @property
    def _most_tries(self) -> int:
        size = self._reference.traits.size
        return _FEW_TRIES if size > _HUGE else _MOST_WORK // max(1, size)

    def _without(self, layer: str, inputs: Mapping[str, Array]) -> Arrays | None:
        """The outputs if the layer gave only zeros, or None if the network then cannot run."""
        try:
            return dict(zip(self._outputs, self._values(inputs, self._outputs, silent=layer), strict=True))
        except KilnError:
            return None


def _fails_parity(outputs: Arrays | None, sample: Expected) -> bool:
    """In any precision."""
    allowed = sample.allowed[HALF]
    return outputs is None or not all(
        outputs[name].shape == right.shape and (np.abs(outputs[name].astype(np.float64) - right) <= allowed[name]).all()
        for name, right in sample.outputs.items()
    )


def _is_switch(node: NodeProto, varying: set[str]) -> bool:
    return node.op_type in _SWITCHES or (node.op_type == "Mul" and len(varying.intersection(node.input)) == 2)


def _awake(activities: Sequence[Activity]) -> Array:
    columns = [np.zeros((len(activities), 0), bool)]
    for layer in zip(*activities, strict=True):
        means, squares = np.moveaxis(np.stack(layer), 1, 0)
        centre = np.median(means, axis=0)
        moves = np.sqrt(np.maximum(squares - np.square(means), 0) + np.square(means - centre))
        columns.append(moves > _FAINT * np.sqrt(np.mean(np.square(moves.max(0)))))
    return np.hstack(columns)
