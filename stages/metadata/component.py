"""metadata:<model>:<component>: one file's interface, its calling convention, and the pickle that forks read."""

import copy
import gc
import itertools
import math
import pickle
from dataclasses import replace
from pathlib import Path

import onnx

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import MAX_ELEMENTS, Bounds, Interface, TensorSpec, check_slices
from modelkiln_runtime.format.signature import network_signature
from modelkiln_runtime.run import samples
from stages.metadata import slices
from stages.onnx_io import onnx_graph
from stages.onnx_io.shape_analysis import shaping_values
from stages.prepare import editing
from stages.prepare.normalize.graph import normalized
from stages.prepare.normalize.number_types import TINYGRADS_TYPES
from stages.process.channel import channel
from stages.protocol.messages import Context
from stages.protocol.metadata import ReadComponent
from stages.reference import second_reading
from stages.reference.network import Reference

_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_KEEP_VALUES = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def run(params: ReadComponent, context: Context) -> None:
    component = params.component
    model = onnx_graph.read_flat(params.onnx.path)
    properties = {entry.key: entry.value for entry in model.metadata_props}
    shapes = {
        value.name: shape
        for value in onnx_graph.inputs(model.graph)
        if (shape := params.input_shapes.get(value.name)) is not None
        if value.name not in params.default_shapes or _fits(value, shape)
    }
    interface = Interface(
        inputs={value.name: _input(value, shapes.get(value.name)) for value in onnx_graph.inputs(model.graph)},
        outputs={},
        slices=_slices(properties.get("output_slices"), params.output_slices, params.has_default_slices),
        checkpoint=properties.get("model_checkpoint"),
        synthetic="modelkiln_synthetic" in properties,
        half=_uses_half(model.graph),
    )
    fixed = {name: spec.shape for name, spec in interface.inputs.items()}
    restated = normalized(params.onnx.path, fixed)
    gc.collect(1)  # the graph that was edited holds any weights that the file has in Constant nodes
    _check_inputs(restated.graph, params.onnx.path)
    bounds = _index_bounds(model.graph)
    reference = Reference(params.onnx.path, copy.deepcopy(model))
    interface = replace(interface, outputs=_outputs(model.graph, reference, interface, bounds))
    if not interface.inputs or not interface.outputs:
        raise KilnError("the graph has no inputs or no outputs, so there is nothing to compile")
    second_reading.check_slices(properties.get("output_slices"), params.output_slices, interface)
    second_reading.check_order((value.name for value in model.graph.input), interface)
    check_slices(interface)
    params.normalized.path.write_bytes(restated.SerializeToString())
    params.interface.write(interface)
    params.signature.write(network_signature(component, interface, bounds))
    params.metadata.path.write_bytes(pickle.dumps(interface.metadata, protocol=4))


def _check_inputs(graph: onnx.GraphProto, folder: Path) -> None:
    """A JIT would keep what the first value decided, and validation's few samples might never show it."""
    shaping, read = shaping_values(graph), {value.name for value in graph.output}
    for node in reversed(graph.node):
        if node.op_type != "Shape" and read.intersection(node.output):
            read.update(onnx_graph.reads(node))
    if graph.input and graph.output and read.isdisjoint(value.name for value in graph.input):
        raise KilnError("no output depends on the values of an input, so there is nothing to compile")
    for value in onnx_graph.inputs(graph):
        if value.name in shaping:
            raise KilnError(
                f"the values of the input {value.name} decide a shape, a range or a branch of the "
                f"{onnx_graph.describe(_source_node(folder, shaping[value.name], graph))}, which a compiled model "
                "fixes once and for all: export the model with a constant there"
            )
        if value.name == "self":
            raise KilnError("tinygrad cannot pass an input named self: export the model with another name for it")


def _source_node(folder: Path, node: onnx.NodeProto, graph: onnx.GraphProto) -> onnx.NodeProto:
    """Finds the file's node that a normalised one came from: the next whose result has kept its name."""
    source = editing.serialize(editing.read(folder)).graph
    writers = {name: each for each in source.node for name in each.output}
    later = itertools.dropwhile(lambda each: each != node, graph.node)
    return next((writers[name] for each in later for name in each.output if name in writers), node)


def _slices(own: str | None, declared: tuple[tuple[str, Bounds], ...], is_default: bool) -> dict[str, Bounds]:
    table = {name: (start, stop) for name, (start, stop) in declared}
    if own is None:
        return table
    if (carried := slices.decode(own)) and table and carried != table and not is_default:
        raise KilnError("the file carries slices that differ from the registry's: remove `output_slices` there")
    return carried or table


def _dimensions(value: onnx.ValueInfoProto) -> list[int | None]:
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]


def _fits(value: onnx.ValueInfoProto, shape: tuple[int, ...]) -> bool:
    if not value.type.tensor_type.HasField("shape"):
        return True
    own = _dimensions(value)
    return len(shape) == len(own) and all(side in (None, wanted) for side, wanted in zip(own, shape, strict=True))


def _spec(value: onnx.ValueInfoProto, shape: tuple[int, ...]) -> TensorSpec:
    if math.prod(shape) > MAX_ELEMENTS:
        raise KilnError(f"{value.name} is {shape}, past the limit of {MAX_ELEMENTS} values")
    if (dtype := onnx_graph.dtype_of(value)) == "object":
        raise KilnError(f"{value.name} holds strings, and a compiled model takes and gives only numbers")
    if value.type.tensor_type.elem_type not in TINYGRADS_TYPES:
        raise KilnError(f"{value.name} is {dtype}, which tinygrad lacks: export the model with a wider type for it")
    return TensorSpec(shape, dtype)


def _input(value: onnx.ValueInfoProto, declared: tuple[int, ...] | None) -> TensorSpec:
    own = _dimensions(value)
    if any(dim.HasField("dim_value") and not dim.dim_value for dim in value.type.tensor_type.shape.dim):
        raise KilnError(f"{value.name} has a side of 0, and so no values: export the model without that input")
    shown = ", ".join(str(side or "any") for side in own)
    if not value.type.tensor_type.HasField("shape"):
        if declared is None and value.type.HasField("tensor_type"):
            channel.note(f"{value.name} has no shape, and is built as one value: give its sides in `input_shapes`")
        return _spec(value, declared or ())
    if declared is None:
        shape = tuple(side or 1 for side in own)
        if None in own[1:]:  # the first is the batch
            channel.note(f"{value.name} is [{shown}], and is built as {list(shape)}: give its sides in `input_shapes`")
        return _spec(value, shape)
    if not _fits(value, declared):
        raise KilnError(f"`input_shapes` gives {value.name} as {list(declared)}, but the file has [{shown}]")
    return _spec(value, declared)


def _outputs(
    graph: onnx.GraphProto, reference: Reference, known: Interface, bounds: dict[str, int]
) -> dict[str, TensorSpec]:
    for value in graph.output:
        _spec(value, ())
    shapes = {value.name: tuple(side or 0 for side in _dimensions(value)) for value in graph.output}
    if not all(shape and all(shape) for shape in shapes.values()):  # only a run tells what a dynamic side becomes
        results = reference(samples.sample(network_signature("network", known, bounds)))
        shapes = {name: result.shape for name, result in results.items()}
    if empty := [name for name, shape in shapes.items() if not all(shape)]:
        raise KilnError(
            f"the result of {reference.writer_of(empty[0])} has no values: "
            "correct the model's `input_shapes`, or export it without that output"
        )
    return {value.name: _spec(value, shapes[value.name]) for value in graph.output}


def _uses_half(graph: onnx.GraphProto) -> bool:
    casts = (item.i for node in onnx_graph.nodes(graph) for item in node.attribute if item.name == "to")
    declared = (value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
    return any(kind in _HALVES for kind in (*casts, *declared, *(t.data_type for t in onnx_graph.tensors(graph))))


def _index_bounds(graph: onnx.GraphProto) -> dict[str, int]:
    """Maps each input that indexes a table of weights, as token ids do, to the rows of the smallest such table."""
    tables = {tensor.name: tensor.dims for tensor in graph.initializer}
    origins = {value.name: value.name for value in onnx_graph.inputs(graph)}
    bounds: dict[str, int] = {}
    for node in graph.node:
        if node.op_type in _KEEP_VALUES and node.input[0] in origins:
            origins[node.output[0]] = origins[node.input[0]]
        elif node.op_type == "Gather" and node.input[0] in tables and node.input[1] in origins:
            rows = tables[node.input[0]][next((item.i for item in node.attribute if item.name == "axis"), 0)]
            name = origins[node.input[1]]
            bounds[name] = min(rows, bounds.get(name, rows))
    return bounds
