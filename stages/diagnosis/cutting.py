"""The part of a model that ends in one value, and what that value should be."""

import shutil
from pathlib import Path

import onnx

from stages.onnx_io import onnx_graph
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.protocol.diagnosis import Failure
from stages.reference import expected, rewriting
from stages.reference.expected import Expected
from stages.reference.inputs import Sample
from stages.reference.network import Reference
from stages.reference.tolerance import expect_of_few


def sorted_model(folder: Path) -> onnx.ModelProto:
    model = onnx_graph.read(folder)
    rewriting.sort(model.graph)
    return model


def cut(source: Path, value: str, folder: Path) -> Path:
    """Both are folders that hold a model.onnx. The part keeps every input, so it is called as the whole is."""
    model, needed = sorted_model(source), {value}
    graph, nodes = model.graph, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(rewriting.reads(node))
            nodes.append(node)
    part = onnx.GraphProto(
        name=graph.name,
        node=nodes[::-1],
        input=[each for each in graph.input if each.name in needed or each in onnx_graph.inputs(graph)],
        output=[onnx.ValueInfoProto(name=value)],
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
