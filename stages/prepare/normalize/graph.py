"""Takes each node through the rules in turn, and refuses by name those that tinygrad could still not run."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import onnx
from onnx import NodeProto, TensorProto, helper

from modelkiln_runtime.errors import KilnError, first_line
from stages.onnx_io import onnx_graph
from stages.onnx_io.onnx_graph import TINYGRAD_DOMAIN
from stages.prepare.editing import Shape
from stages.prepare.normalize import (
    arithmetic,
    calls,
    indexing,
    layers,
    number_types,
    opsets,
    quantized,
    resize,
    structure,
    windows,
)
from stages.prepare.normalize.values import Unknown
from stages.prepare.normalize.writer import Refused, Results, Writer

Rule = Callable[[Writer, NodeProto], Results]
_TABLES: tuple[Mapping[str, Rule], ...] = (
    number_types.RULES,
    windows.RULES,
    layers.RULES,
    resize.RULES,
    indexing.RULES,
    arithmetic.RULES,
    quantized.RULES,
    structure.RULES,
)
_MOST_NAMED = 3  # nodes in one refusal


def normalized(folder: Path, shapes: Mapping[str, Shape], flat: onnx.ModelProto | None = None) -> onnx.ModelProto:
    """The model in `folder`, to whose files it still refers, for inputs of these shapes. Values keep their names.

    `flat` is that model, if it has been read already. It is changed.
    """
    model = flat or onnx_graph.read_flat(folder)
    _Pass(model, folder, shapes).run()
    return model


class _Pass:
    def __init__(self, model: onnx.ModelProto, folder: Path, shapes: Mapping[str, Shape]) -> None:
        self._model, self._graph = model, model.graph
        self._opsets = {each.domain: each.version for each in model.opset_import}
        self._old = self._opsets.get("", opsets.OLDEST_KEPT)
        self._opsets |= {"": max(self._old, opsets.OLDEST_KEPT), TINYGRAD_DOMAIN: 1}
        self._write = Writer(self._graph, folder, self._opsets, self._add)
        self._kept: list[NodeProto] = []
        self._source: NodeProto | None = None  # the file's node that is being visited
        self._faults: dict[str, tuple[str, NodeProto | None]] = {}  # by result: what tinygrad lacks, and for which
        for value in onnx_graph.inputs(self._graph):
            value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shapes[value.name]))
            self._write.add_input(value)

    def run(self) -> None:
        graph, write, sources = self._graph, self._write, list(self._graph.node)
        if graph.sparse_initializer:
            name = graph.sparse_initializer[0].values.name
            raise KilnError(f"tinygrad lacks sparse weights, such as {name}: export the model with dense ones")
        inputs = onnx_graph.inputs(graph)
        for tensor in list(graph.initializer):
            number_types.admit(write, tensor)
        for self._source in sources:
            try:
                self._visit(self._source, from_file=True)
            except Refused as refusal:
                raise KilnError(f"the {onnx_graph.describe(self._source)} {refusal}") from None
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                raise KilnError(
                    f"the {onnx_graph.describe(self._source)} does not fit what it reads ({first_line(error)}): "
                    "correct the model's `input_shapes`, or export it again"
                ) from error
        needed = {value.name for value in graph.output}
        onnx_graph.arrange(graph.node, nodes := onnx_graph.leading_to(needed, self._kept))
        onnx_graph.arrange(graph.initializer, [tensor for tensor in graph.initializer if tensor.name in needed])
        onnx_graph.arrange(graph.input, inputs)
        self._refuse([self._faults[node.output[0]] for node in nodes if node.output[0] in self._faults])
        used = {"", *(node.domain for node in onnx_graph.nodes(graph))}
        del self._model.opset_import[:]
        self._model.opset_import.extend(helper.make_opsetid(*each) for each in self._opsets.items() if each[0] in used)
        self._model.ir_version = max(self._model.ir_version, 7)  # that of opset 13

    def _add(self, node: NodeProto, from_file: bool = False) -> None:
        self._graph.node.append(node)
        self._visit(self._graph.node[-1], from_file)

    def _visit(self, node: NodeProto, from_file: bool) -> None:
        write, is_old = self._write, from_file and self._old < opsets.OLDEST_KEPT and not node.domain
        if is_old and self._replace(node, lambda write, node: opsets.upgrade(write, node, self._old)):
            return
        _tidy(write, node)
        operator = f"{node.domain}.{node.op_type}".lstrip(".")
        if any(self._replace(node, table[operator]) for table in _TABLES if operator in table):
            return
        lacking = calls.fit(node, write.schema(node), self._opsets.get(node.domain, 1))
        if lacking and (self._replace(node, structure.expand) or self._replace(node, structure.fold)):
            return
        if lacking := lacking or self._lacking_type(node):
            self._faults[node.output[0]] = lacking, self._source
        self._kept.append(node)
        write.add_node(node)

    def _replace(self, node: NodeProto, rule: Rule) -> bool:
        results = None
        with suppress(Unknown):
            results = rule(self._write, node)
        if results is None:
            return False
        for name, result in zip(node.output, [results] if isinstance(results, str) else results, strict=True):
            self._add(helper.make_node("Identity", [result], [name]))
        return True

    def _lacking_type(self, node: NodeProto) -> str | None:
        constants = self._write.constants
        codes = [constants[name].data_type for name in node.input if name in constants]
        codes += [each.i if each.name in number_types.TYPE_ATTRIBUTES else each.t.data_type for each in node.attribute]
        unknown = [code for code in codes if code and code not in number_types.TINYGRADS_TYPES]
        return f"the type {TensorProto.DataType.Name(unknown[0]).lower()}" if unknown else None

    def _refuse(self, faults: list[tuple[str, NodeProto | None]]) -> None:
        if not faults:
            return
        first = dict(reversed(faults))
        lacking = ", ".join(sorted(first)).replace(", the operator", ",")
        nodes = dict.fromkeys(f"the {onnx_graph.describe(node)}" for _, node in sorted(first.items()) if node)
        raise KilnError(
            f"tinygrad lacks {lacking}, for {' and '.join(list(nodes)[:_MOST_NAMED])}: "
            "export the model without it, or give the target a `tinygrad` that has it"
        )


def _tidy(write: Writer, node: NodeProto) -> None:
    """tinygrad passes None for an input that has no name, and stores an output that has none under that name."""
    for names in (node.input, node.output):
        while names and not names[-1]:
            del names[-1]
    if "" in node.output:
        node.output[:] = [name or write.name() for name in node.output]
    for each in node.attribute:
        if each.HasField("t"):
            number_types.store_raw(each.t)
