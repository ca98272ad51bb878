"""Makes a component of the part of a graph that ends in one value."""

from dataclasses import replace

from modelkiln_runtime.format.interface import TensorSpec
from stages.diagnosis import cutting
from stages.prepare.architecture import take_apart
from stages.protocol.diagnosis import CutGraph
from stages.protocol.messages import Context
from stages.reference import expected


def run(params: CutGraph, context: Context) -> None:
    spec = TensorSpec((), "float32")  # only validation looks at the shape
    if params.failure and params.expected:
        part = cutting.cut(params.source.path, params.value, context.scratch / "source")
        samples = cutting.expect_of(part, cutting.failed_samples(params.failure))
        expected.write(params.expected.path, expected.Expectations(samples, [], [], []))
        output = samples[0].outputs[params.value]
        spec = TensorSpec(output.shape, "float32" if output.dtype.kind == "f" else output.dtype.name)
    network, outputs = params.network, {params.value: spec}
    network.signature.write(signature := replace(params.whole.signature.read(), outputs=outputs))
    params.interface.write(replace(params.whole_interface.read(), outputs=outputs, slices={}))
    take_apart(cutting.cut(params.whole.onnx.path, params.value, network.onnx.path), signature, network.parts.path)
