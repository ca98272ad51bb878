"""An ONNX file as a function of tensors."""

import tempfile
from collections.abc import Mapping

from onnx import TensorProto, numpy_helper
from tinygrad import Tensor, dtypes

from stages.backend import shims, weightless
from stages.backend.onnx_reader import onnx
from stages.compile.architecture import Architecture
from stages.onnx_io import onnx_graph


class Runner:
    """`weights` are those of the architecture, and hold nothing until they are loaded or linked."""

    def __init__(self, architecture: Architecture, device: str) -> None:
        self._architecture, self._signature, self._device = architecture, architecture.signature, device
        graph = architecture.model.graph
        self._dtypes = {value.name: getattr(dtypes, onnx_graph.dtype_of(value)) for value in onnx_graph.inputs(graph)}
        shims.onnx_operators()
        with tempfile.NamedTemporaryFile(suffix=".onnx", delete=False) as file:  # the stage's scratch folder holds it
            file.write(architecture.model.SerializeToString())
        self._runner = onnx.OnnxRunner(file.name)
        self.weights = [
            weightless.add_empty_weight(self._runner, tensor.name, tuple(tensor.dims), tensor.data_type)
            for tensor in architecture.weights
        ]
        if architecture.digest:
            shapes = (tensor for tensor in graph.initializer if tensor.data_type == TensorProto.INT64)
            weightless.give_values(self._runner, {each.name: numpy_helper.to_array(each).tolist() for each in shapes})

    def load_weights(self) -> None:
        for weight, content in zip(self.weights, self._architecture.contents(), strict=True):
            weightless.fill(weight, content)

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Takes the inputs that it needs, from any device and in any shape of the right size."""
        feed = {
            name: inputs[name].to(self._device).reshape(self._signature.arguments[name].shape).cast(dtype)
            for name, dtype in self._dtypes.items()
        }
        outputs = self._runner(feed)
        if self._device.startswith("CPU"):  # reused memory stays in its caches
            shims.forget_intermediates(self._runner)
        return {
            name: outputs[name].cast(getattr(dtypes, spec.dtype)).contiguous()
            for name, spec in self._signature.outputs.items()
        }
