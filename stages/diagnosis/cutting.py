"""The part of a model that ends in one value, and what that value should be."""

import copy
import shutil
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from stages.onnx_io import onnx_graph
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.prepare import editing
from stages.protocol.compile import WHOLE, NetworkFiles
from stages.protocol.diagnosis import Failure
from stages.reference import expected
from stages.reference.expected import Expected
from stages.reference.inputs import Sample
from stages.reference.network import Reference
from stages.reference.tolerance import expect_of_few


def source_model(folder: Path) -> onnx.ModelProto:
    """The user's graph, with the names that normalising gives to the values inside its functions."""
    return editing.serialize(editing.read(folder))


def compiled_model(network: NetworkFiles) -> onnx.ModelProto:
    """The graph that `prepare` gave to the compiler. Unless it was optimised, its folder has only the source's."""
    model = onnx.load_model_from_string((network.parts.path / WHOLE).read_bytes())
    for node in model.graph.node:
        if node.op_type == "Contiguous":
            node.domain = onnx_graph.TINYGRAD_DOMAIN
    return model


def cut(whole: onnx.ModelProto, source: Path, values: Sequence[str], folder: Path) -> Path:
    """The weights are in `source`. The part keeps every input, so it is called as the whole model is."""
    part = editing.load(copy.deepcopy(whole), source)
    by_name = ir.convenience.create_value_mapping(part.graph)
    part.graph.outputs[:] = [by_name[name] for name in values]
    for value in part.graph.outputs:
        value.type = value.shape = None
    editing.prune(part)
    model = editing.serialize(part)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    copies: dict[str, str] = {}
    for tensor in onnx_graph.tensors(model.graph):
        for entry in (entry for entry in tensor.external_data if entry.key == "location"):
            if entry.value not in copies:  # a new name is needed, since the file may be model.onnx itself
                copies[entry.value] = f"weights{len(copies)}"
                shutil.copyfile(source / entry.value, folder / copies[entry.value])
            entry.value = copies[entry.value]
    (folder / MODEL_NAME).write_bytes(model.SerializeToString())
    return folder


def failed_samples(failure: Failure) -> list[Expected]:
    """The samples that the failure's message names."""
    samples = expected.read(failure.expected.path).samples
    return [sample for sample in samples if sample.label in failure.cause] or samples


def expect_of(part: Path, failed: list[Expected]) -> list[Expected]:
    return expect_of_few(Reference(part), [Sample(sample.label, sample.inputs) for sample in failed])
