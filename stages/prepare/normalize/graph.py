"""Takes each node through the rules in turn, and refuses by name those that tinygrad could still not run."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import onnx
import onnx_ir as ir

from modelkiln_runtime.errors import KilnError, first_line
from stages.onnx_io import onnx_graph
from stages.prepare import editing
from stages.prepare.nodes import operator_of
from stages.prepare.normalize import (
    arithmetic,
    calls,
    fourier,
    indexing,
    layers,
    loops,
    number_types,
    opsets,
    quantized,
    recurrent,
    resize,
    sampling,
    structure,
    windows,
)
from stages.prepare.normalize.chains import cut_long_chains
from stages.prepare.normalize.squares import keep_squares_wide
from stages.prepare.values import Unknown
from stages.prepare.writer import Refused, Results, Rule, Writer

_TABLES: tuple[Mapping[str, Rule], ...] = (
    windows.RULES,
    layers.RULES,
    resize.RULES,
    indexing.RULES,
    arithmetic.RULES,
    quantized.RULES,
    structure.RULES,
    loops.RULES,
    recurrent.RULES,
    sampling.RULES,
    fourier.RULES,
    number_types.RULES,
)
_MOST_NAMED = 3  # nodes in one refusal


def normalized(folder: Path, shapes: Mapping[str, editing.Shape]) -> onnx.ModelProto:
    """The model in `folder`, to whose files it still refers, for inputs of these shapes. Values keep their names."""
    model = editing.read(folder)
    for value in model.graph.inputs:
        value.shape = ir.Shape(shapes[str(value.name)])
    _Normalizer(model).run()
    keep_squares_wide(model)
    cut_long_chains(model)
    return editing.serialize(model, inner_types=True)


class _Normalizer:
    def __init__(self, model: ir.Model) -> None:
        self._model, self._file_opset, self._file_nodes = model, model.opset_imports[""], set(model.graph)
        self._source: ir.Node  # the file's node that is being restated
        self._faults: dict[ir.Node, tuple[str, ir.Node]] = {}  # what tinygrad lacks for a node, and its source
        model.opset_imports[""] = max(self._file_opset, opsets.OLDEST_KEPT)
        model.ir_version = max(model.ir_version, 7)  # the version that came with opset 13

    def run(self) -> None:
        write = Writer(self._model, self._restate, recursive=True)
        for value in list(self._model.graph.initializers.values()):
            if (admitted := number_types.admit(write, value)) is not value:
                value.type = value.shape = None  # the unpacked numbers have a wider type
                write.replace(value, admitted)
        try:
            write.run()
        except Refused as refusal:
            raise KilnError(f"{_describe(self._source)} {refusal}") from None
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise KilnError(
                f"{_describe(self._source)} does not fit what it reads ({first_line(error)}): "
                "correct the model's `input_shapes`, or export it again"
            ) from error
        if faults := dict(self._faults[node] for node in reversed(self._model.graph) if node in self._faults):
            lacking = ", ".join(sorted(faults)).replace(", the operator", ",")
            nodes = dict.fromkeys(_describe(faults[each]) for each in sorted(faults))
            raise KilnError(
                f"tinygrad lacks {lacking}, for {' and '.join(list(nodes)[:_MOST_NAMED])}: "
                "export the model without it, or give the target a `tinygrad` that has it"
            )

    def _restate(self, write: Writer, node: ir.Node) -> Results:
        if node in self._file_nodes:
            self._source = node
        if node.op_type == "Constant":
            return number_types.lift_constant(write, node)
        for rule in self._rules(write, node):
            with suppress(Unknown):
                if (results := rule(write, node)) is not None:
                    # Later passes place kernels by these nodes too, so stored tunings depend on them.
                    return [
                        write("Identity", each) for each in ([results] if isinstance(results, ir.Value) else results)
                    ]
        return None

    def _rules(self, write: Writer, node: ir.Node) -> Iterator[Rule]:
        """The rules to try, until one replaces the node. Each may change it, so the next is chosen afterwards."""
        if self._file_opset < opsets.OLDEST_KEPT and node.version is None and not node.domain:  # ours have a version
            yield lambda write, node: opsets.upgrade(write, node, self._file_opset)
        yield _tidy
        yield from (table[operator] for table in _TABLES if (operator := operator_of(node)) in table)
        if lacking := calls.fit(node, write.schema(node), self._model.opset_imports.get(node.domain, 1)):
            yield from (structure.expand, structure.fold)
        if lacking := lacking or number_types.lacking_type(node):
            self._faults[node] = lacking, self._source


def _describe(node: ir.Node) -> str:
    return f"the {onnx_graph.describe(ir.serde.serialize_node(node))}"


def _tidy(write: Writer, node: ir.Node) -> None:
    """tinygrad passes None for an input that has no name, and stores an output that has none under that name."""
    while node.inputs and not node.inputs[-1]:
        node.resize_inputs(len(node.inputs) - 1)
    while node.outputs and not node.outputs[-1].name:
        node.resize_outputs(len(node.outputs) - 1)
    for value in node.outputs:
        value.name = value.name or write.name()
    for each in node.attributes.values():
        number_types.store_raw(each.value)
