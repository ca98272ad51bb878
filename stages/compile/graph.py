"""An ONNX file as a function of tensors."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from tinygrad import Tensor, dtypes
from tinygrad.nn.onnx import OnnxRunner

from modelkiln_runtime.signature import Signature
from stages import onnx_graph
from stages.internals import basics


class Graph:
    def __init__(self, folder: Path, signature: Signature, device: str) -> None:
        self._signature, self._device = signature, device
        model = onnx_graph.read(folder)
        onnx_graph.rename_contiguous(model, "Contiguous")
        self._dtypes = {}
        for value in onnx_graph.inputs(model.graph):
            self._dtypes[value.name] = getattr(dtypes, onnx_graph.dtype_of(value))
            for dim, side in zip(value.type.tensor_type.shape.dim, signature.arguments[value.name].shape, strict=True):
                dim.dim_value = side
        for tensor in onnx_graph.tensors(model.graph):
            for entry in tensor.external_data:
                if entry.key == "location":
                    entry.value = str(folder.resolve() / entry.value)
        basics.onnx_operators()
        with tempfile.NamedTemporaryFile(suffix=".onnx", delete=False) as file:  # the stage's scratch folder holds it
            file.write(model.SerializeToString())
        self._runner = OnnxRunner(file.name)

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Takes the inputs that it needs, from any device and in any shape of the right size."""
        feed = {
            name: inputs[name].to(self._device).reshape(self._signature.arguments[name].shape).cast(dtype)
            for name, dtype in self._dtypes.items()
        }
        outputs = self._runner(feed)
        return {
            name: outputs[name].cast(getattr(dtypes, spec.dtype)).contiguous()
            for name, spec in self._signature.outputs.items()
        }
