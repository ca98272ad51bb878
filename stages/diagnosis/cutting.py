"""The part of a model that ends in one value, and what that value should be."""

import copy
import shutil
from collections.abc import Sequence
from pathlib import Path

import onnx

from stages.onnx_io import onnx_graph
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.protocol.compile import WHOLE, NetworkFiles
from stages.protocol.diagnosis import Failure
from stages.reference import expected
from stages.reference.expected import Expected
from stages.reference.inputs import Sample
from stages.reference.network import Reference
from stages.reference.tolerance import expect_of_few


def compiled_model(network: NetworkFiles) -> onnx.ModelProto:
    """As `prepare` left it, which is more than its folder's model.onnx where it was only normalised."""
    model = onnx.load_model_from_string((network.parts.path / WHOLE).read_bytes())
    for node in model.graph.node:
        if node.op_type == "Contiguous":
            node.domain = onnx_graph.TINYGRAD_DOMAIN
    model.opset_import.add(domain=onnx_graph.TINYGRAD_DOMAIN, version=1)
    return model


def cut(whole: onnx.ModelProto, source: Path, values: Sequence[str], folder: Path) -> Path:
    """`source` has the whole's weights. The part keeps every input, so it is called as the whole is."""
    model, needed = copy.deepcopy(whole), set(values)
    graph, nodes = model.graph, onnx_graph.leading_to(needed, model.graph.node)
    part = onnx.GraphProto(
        name=graph.name,
        node=nodes,
        input=[each for each in graph.input if each.name in needed or each in onnx_graph.inputs(graph)],
        output=[onnx.ValueInfoProto(name=value) for value in values],
        initializer=[tensor for tensor in graph.initializer if tensor.name in needed],
    )
    graph.CopyFrom(part)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    copies: dict[str, str] = {}
    for tensor in onnx_graph.tensors(graph):
        for entry in (entry for entry in tensor.external_data if entry.key == "location"):
            if entry.value not in copies:  # which may be the source's own model.onnx
                copies[entry.value] = f"weights{len(copies)}"
                shutil.copyfile(source / entry.value, folder / copies[entry.value])
            entry.value = copies[entry.value]
    (folder / MODEL_NAME).write_bytes(model.SerializeToString())
    return folder


def failed_samples(failure: Failure) -> list[Expected]:
    """Those that the failure's message names."""
    samples = expected.read(failure.expected.path).samples
    return [sample for sample in samples if sample.label in failure.cause] or samples


def expect_of(part: Path, failed: list[Expected]) -> list[Expected]:
    return expect_of_few(Reference(part), [Sample(sample.label, sample.inputs) for sample in failed])
