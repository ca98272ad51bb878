"""An ONNX file's graph, with its large weights left on disk."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import inliner, version_converter

from modelkiln_runtime.errors import KilnError, first_line
from stages.onnx_io import onnx_wire

TINYGRAD_DOMAIN = "org.tinygrad"
OLDEST_OPSET = 7  # onnxruntime runs no older one
_USUAL_OPSET = 17
_LONGEST_ATTRIBUTE = 60  # characters


def read(folder: Path) -> onnx.ModelProto:
    try:
        return onnx.load_model_from_string(onnx_wire.skeleton(folder / onnx_wire.MODEL_NAME))
    except DecodeError as error:
        raise KilnError(f"the ONNX file is damaged ({error}): fetch or export it again") from None


def read_flat(folder: Path) -> onnx.ModelProto:
    """Inlines the functions and sorts the nodes, for the reference. What is compiled goes through onnx-ir instead."""
    model = read(folder)
    for each in (*model.opset_import, *nodes(model.graph)):
        if each.domain == "ai.onnx":
            each.domain = ""
    if all(each.domain for each in model.opset_import):  # whatever restates a node needs ONNX's own operators
        model.opset_import.add(domain="", version=opset(model))
    if model.functions:
        model = _inlined(model)
    sort(model.graph)
    return converted(model, OLDEST_OPSET) if opset(model) < OLDEST_OPSET else model


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """onnx's inliner forgets a function's default attributes, and the opsets that only the function imports."""
    versions = {each.domain: each.version for each in model.opset_import}
    for imported in (each for function in model.functions for each in function.opset_import):
        imported.version = versions.setdefault(imported.domain, imported.version)  # ONNX requires that they agree
    del model.opset_import[:]
    model.opset_import.extend(onnx.helper.make_opsetid(*each) for each in versions.items())
    defaults = {(each.domain, each.name, each.overload): each.attribute_proto for each in model.functions}
    for node in (node for body in (model.graph, *model.functions) for node in nodes(body)):
        given = {each.name for each in node.attribute}
        own = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(each for each in own if each.name not in given)
    return inliner.inline_local_functions(model)


def opset(model: onnx.ModelProto) -> int:
    return max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=_USUAL_OPSET)


def since(operator: str, version: int) -> int:
    """The opset that last changed the operator, or 0 for one that onnx does not know."""
    return onnx.defs.get_schema(operator, version).since_version if onnx.defs.has(operator, version) else 0


def converted(model: onnx.ModelProto, version: int) -> onnx.ModelProto:
    try:
        return version_converter.convert_version(model, version)
    except Exception as error:  # its errors share no base class
        own, cause = opset(model), first_line(error).rpartition("failed: ")[2]
        changed = [node for node in nodes(model.graph) if since(node.op_type, own) != since(node.op_type, version)]
        node = max(changed or model.graph.node, key=lambda node: node.op_type in cause)
        raise KilnError(
            f"onnxruntime, which validates every model, cannot run the {describe(node)} at opset {own}, and onnx "
            f"cannot convert it ({cause}): export the model at opset {version}"
        ) from None


def nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        yield from inner_nodes(node)


def inner_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The nodes of its subgraphs."""
    for attribute in node.attribute:
        if attribute.HasField("g") or attribute.graphs:
            for subgraph in (attribute.g, *attribute.graphs):
                yield from nodes(subgraph)


def reads(node: onnx.NodeProto) -> list[str]:
    """The names of its inputs, and of all that its subgraphs read."""
    return [name for each in (node, *inner_nodes(node)) for name in each.input if name]


def arrange(field: Any, items: Sequence[Any]) -> None:
    """Leaves just these of a repeated field's messages, in this order. Nothing is copied, for they may hold weights."""
    places = {id(item): place for place, item in enumerate(items)}
    field.sort(key=lambda item: places.get(id(item), len(places)))
    del field[len(places) :]


def sort(graph: onnx.GraphProto) -> None:
    """Puts each node after those that it reads. Converters to float16 leave their casts at the end."""
    listed = list(graph.node)
    writers = {name: node for node in listed for name in node.output}
    placed: dict[int, onnx.NodeProto] = {}
    begun, waiting = set(), listed[::-1]
    while waiting:
        if id(node := waiting[-1]) in begun:
            placed.setdefault(id(node), waiting.pop())
            continue
        begun.add(id(node))
        for earlier in (writers[name] for name in reversed(reads(node)) if name in writers):
            if id(earlier) not in begun:
                waiting.append(earlier)
            elif id(earlier) not in placed:
                raise KilnError(f"the {describe(node)} depends on its own result: export the model again")
    arrange(graph.node, list(placed.values()))


def describe(node: onnx.NodeProto) -> str:
    """Gives words such as "Conv (group=1, strides=[2, 2]) named stem"."""
    attributes = f" ({', '.join(map(_describe_attribute, node.attribute))})" if node.attribute else ""
    return f"{node.op_type}{attributes} " + (f"named {node.name}" if node.name else f"that gives {node.output[0]}")


def _describe_attribute(attribute: onnx.AttributeProto) -> str:
    value = onnx.helper.get_attribute_value(attribute)
    if not isinstance(value, bytes | int | float | list):
        return f"{attribute.name}=..."
    text = os.fsdecode(value) if isinstance(value, bytes) else f"{value:g}" if isinstance(value, float) else str(value)
    return f"{attribute.name}={text if len(text) <= _LONGEST_ATTRIBUTE else '...'}"


def tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in nodes(graph):
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.g.initializer)


def inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old files list their weights among the inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def dtype_of(value: onnx.ValueInfoProto) -> str:
    if not value.type.tensor_type.elem_type:
        raise KilnError(f"{value.name} is not a tensor, and a compiled model takes and gives only tensors")
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name


def rename_contiguous(model: onnx.ModelProto, operator: str) -> bool:
    """Moves `Contiguous`, an identity in a domain that no runtime knows, to the default one. Says if there was any."""
    found = [node for node in nodes(model.graph) if (node.domain, node.op_type) == (TINYGRAD_DOMAIN, "Contiguous")]
    for node in found:
        node.domain, node.op_type = "", operator
    used = {"", "ai.onnx", *(node.domain for node in nodes(model.graph))}
    opsets = [opset for opset in model.opset_import if opset.domain in used]
    del model.opset_import[:]
    model.opset_import.extend(opsets)
    return bool(found)
