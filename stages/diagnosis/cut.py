"""Makes a component of the part of a graph that ends in one value."""

from dataclasses import replace

from modelkiln_runtime.format.interface import TensorSpec
from stages.diagnosis import cutting
from stages.onnx_io import onnx_graph
from stages.prepare.architecture import take_apart
from stages.protocol.diagnosis import CutGraph
from stages.protocol.messages import Context
from stages.reference import expected


def run(params: CutGraph, context: Context) -> None:
    spec = TensorSpec((), "float32")  # only validation looks at the shape
    source, whole = params.source.path, params.whole
    if params.failure and params.expected:
        part = cutting.cut(cutting.source_model(source), source, [params.value], context.scratch / "source")
        samples = cutting.expect_of(part, cutting.failed_samples(params.failure))
        expected.write(params.expected.path, expected.Expectations(samples, [], [], []))
        output = samples[0].outputs[params.value]
        spec = TensorSpec(output.shape, "float32" if output.dtype.kind == "f" else output.dtype.name)
    network, outputs = params.network, {params.value: spec}
    network.signature.write(signature := replace(params.whole.signature.read(), outputs=outputs))
    params.interface.write(replace(params.whole_interface.read(), outputs=outputs, slices={}))
    part = cutting.cut(cutting.compiled_model(whole), whole.onnx.path, [params.value], network.onnx.path)
    model = onnx_graph.read(part)
    take_apart(model, part, signature, network.parts.path)
