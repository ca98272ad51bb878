"""Holds a prepared graph against the one that it was made from, with the trained weights and every unit switched on.

A rewrite could spoil a unit because of its weights' values. Parity misses that if the samples leave the unit off, and
the twin has other weights. So both graphs are cut open at every activation, and run in onnxruntime. What an activation
would read is compared, and random values stand in for what it would give.
"""

import copy
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from modelkiln_runtime.errors import KilnError
from stages.onnx_io import onnx_graph
from stages.onnx_io.shape_analysis import varying_values
from stages.process.channel import channel
from stages.reference.coverage import ACTIVATIONS
from stages.reference.expected import HALF, Arrays
from stages.reference.inputs import Sample
from stages.reference.network import Reference
from stages.reference.rewriting import HALVES, NodeRewriter
from stages.reference.tolerance import expect_of_few

_CUT = {*ACTIVATIONS, "Erf"}  # Erf is the gate of a written-out Gelu
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, *HALVES)
_BEFORE, _AFTER = "modelkiln before ", "modelkiln after "  # these begin the names of the two ends of a cut
_LIVE = 0.25, 0.75  # nearly every activation can give such values
_CLOSE = 0.004  # a share of a tensor's root mean square: what `expect` allows for one rounding to float16


class Opened:
    """A graph in which each activation, or each of `only`, has become an identity. Its weights are in `folder`."""

    def __init__(self, model: onnx.ModelProto, folder: Path, only: Collection[str] | None = None) -> None:
        self._model, self._folder = copy.deepcopy(model), folder
        graph = self._model.graph
        varying = varying_values(graph)
        self.activations: dict[str, str] = {}  # a description of each, by its result
        for node in onnx_graph.nodes(graph):
            is_wanted = node.op_type in _CUT and (only is None or node.output[0] in only)
            if is_activation := is_wanted and node.input[0] in varying:
                self.activations[node.output[0]] = onnx_graph.describe(node)
            if is_activation or node.op_type == "Contiguous":
                node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))
        self.outputs = [each.name for each in graph.output]
        with suppress(onnx.shape_inference.InferenceError):
            graph = onnx.shape_inference.infer_shapes(self._model, data_prop=True).graph if self.activations else graph
        types = {each.name: each.type.tensor_type for each in (*graph.value_info, *graph.output)}
        self.floats = {name: each for name, each in types.items() if each.elem_type in _FLOATS}

    def cut(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Takes each of these values from a new input, and gives another name to what the graph computes for it."""
        writer = NodeRewriter(graph := self._model.graph, "cut")
        for name, shape in shapes.items():
            graph.input.append(helper.make_tensor_value_info(_AFTER + name, TensorProto.FLOAT, shape))
            writer.add("Cast", _AFTER + name, output=name, to=self.floats[name].elem_type)
        for node in writer.nodes:
            node.output[:] = [_BEFORE + name if name in shapes else name for name in node.output]
            writer.keep(node)

    def reference(self, outputs: Collection[str]) -> Reference:
        model = copy.deepcopy(self._model)
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return Reference(self._folder, model)


def check_normalized(normalized: onnx.ModelProto, folder: Path, inputs: Arrays) -> None:
    """The twin is made from the normalised graph, so it has any fault of that too.

    An activation that only one of the two graphs has, as within a restated GRU, stays as it is.
    """
    source = onnx_graph.read_flat(folder)
    theirs, ours = ({_essence(x) for x in each.graph.node if x.op_type != "Constant"} for each in (source, normalized))
    if not theirs <= ours:
        kept = {outputs[0] for _, _, outputs, _ in theirs & ours}
        check(Opened(normalized, folder, kept), Opened(source, folder, kept), inputs)


def _essence(node: onnx.NodeProto) -> tuple[str, tuple[str, ...], tuple[str, ...], frozenset[bytes]]:
    settings = frozenset(each.SerializeToString() for each in node.attribute)
    return node.op_type, tuple(node.input), tuple(node.output), settings


def check(original: Opened, prepared: Opened, inputs: Arrays) -> None:
    common = (name for name in original.activations if name in original.floats and name in prepared.floats)
    shapes = {name: tuple(side.dim_value for side in original.floats[name].shape.dim) for name in common}
    if not (shapes := {name: shape for name, shape in shapes.items() if shape and all(shape)}):
        return
    original.cut(shapes)
    prepared.cut(shapes)
    live = np.random.default_rng(0).uniform(*_LIVE, max(map(math.prod, shapes.values())) + len(shapes)).astype("f4")
    for start, (name, shape) in enumerate(shapes.items()):
        inputs = inputs | {_AFTER + name: live[start : start + math.prod(shape)].reshape(shape)}
    places = {_BEFORE + name: f"the input of the {original.activations[name]}" for name in shapes}
    places |= {name: f"the output {name}" for name in original.outputs}
    try:
        wrong = _first_wrong(original, prepared, places, inputs)
    except KilnError as error:  # a sound graph need not run on such values, as when they become indices
        print(error)
        channel.note("only parity checks the rewrites, since the graph does not run with every unit switched on")
        return
    if wrong:
        raise KilnError(
            f"preparation: with every unit switched on, modelkiln's rewrites change {places[wrong]}. "
            "Please report it, with the file. Meanwhile, `optimize: false` on the target leaves most rewrites out"
        )


def _first_wrong(original: Opened, prepared: Opened, names: Collection[str], inputs: Arrays) -> str | None:
    """Tolerances take many runs, so they are worked out only for the values that are not plainly the same."""
    inputs = (reference := original.reference(names)).as_declared(inputs)
    right = reference(inputs)
    del reference  # it holds the weights
    if not right.keys() == (found := prepared.reference(names)(inputs)).keys() == {*names}:
        raise KilnError("onnxruntime cannot load it")  # a Reference then reads the file in its folder instead
    floats = (name for name in names if right[name].dtype.kind == "f" and right[name].shape == found[name].shape)
    with np.errstate(all="ignore"):
        sizes = {name: np.linalg.norm(right[name].ravel()) / np.sqrt(right[name].size) for name in floats}
        finite = (name for name in sizes if np.isfinite(sizes[name]))
        apart = [name for name in finite if not np.abs(found[name] - right[name]).max() <= _CLOSE * sizes[name]]
    if not apart:
        return None
    allowed = expect_of_few(original.reference(apart), [Sample("", inputs)])[0].allowed[HALF]
    return next((name for name in apart if not (np.abs(found[name] - right[name]) <= allowed[name]).all()), None)
