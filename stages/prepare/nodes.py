"""Short ways to read and change one node of onnx-ir."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnx import helper

Input = ir.Value | None  # None is an optional input that is left out
TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype")


def operator_of(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}".lstrip(".")


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    value = node.attributes[name].value if name in node.attributes else default
    return list(value) if isinstance(value, tuple) else value


def set_attribute(node: ir.Node, name: str, value: Any) -> None:
    is_made = isinstance(value, ir.Attr)
    node.attributes[name] = value if is_made else ir.serde.deserialize_attribute(helper.make_attribute(name, value))


def drop_attributes(node: ir.Node, *names: str) -> None:
    for name in names:
        node.attributes.pop(name, None)


def attributes_of(node: ir.Node, *without: str) -> dict[str, Any]:
    return {name: each for name, each in node.attributes.items() if name not in without}


def inputs_of(node: ir.Node, count: int) -> list[Input]:
    return [*node.inputs, *[None] * count][:count]


def set_input(node: ir.Node, index: int, value: Input) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [each.value for each in node.attributes.values() if each.type is ir.AttributeType.GRAPH]


def detach(*nodes: ir.Node) -> None:
    """Until a removed node and its subgraphs let go of their inputs, those still count as used."""
    for node in nodes:
        node.resize_inputs(0)
        detach(*(inner for graph in subgraphs(node) for inner in graph))


def constant(value: Input) -> ir.TensorProtocol | None:
    return value.const_value if value else None


def constants(values: Sequence[Input]) -> list[ir.TensorProtocol]:
    """Their tensors if all of them are constants, and otherwise none."""
    tensors = [value.const_value for value in values if value and value.const_value]
    return tensors if len(tensors) == len(values) else []


def producer(value: Input) -> ir.Node | None:
    return value.producer() if value else None


def only_reader(value: Input) -> ir.Node | None:
    """The node that reads the value, if nothing else does and it is no output of the graph."""
    return value.consumers()[0] if value and len(value.uses()) == 1 and not value.is_graph_output() else None


def known_shape(value: Input) -> tuple[int, ...] | None:
    """The shape that the file declares or that was inferred as it was loaded, with 0 for an unknown side."""
    if value is None or value.shape is None:
        return None
    return tuple(side if isinstance(side, int) else 0 for side in value.shape)
