"""A source ONNX file, run by onnxruntime as it stands."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run.samples import Array
from stages.onnx_io import onnx_graph
from stages.onnx_io.onnx_wire import MODEL_NAME


class Reference:
    def __init__(self, folder: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1  # other steps have the other cores
        options.log_severity_level = 3
        model = onnx_graph.read(folder)
        self._dtypes = {value.name: onnx_graph.dtype_of(value) for value in onnx_graph.inputs(model.graph)}
        self._outputs = [value.name for value in model.graph.output]
        source: bytes | str = str(folder / MODEL_NAME)
        if onnx_graph.rename_contiguous(model, "Identity"):
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
            source = model.SerializeToString()
        try:
            self._session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            raise KilnError(f"onnxruntime cannot load the ONNX file, so nothing could validate it: {error}") from None

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Takes the inputs that it needs from `inputs`."""
        feed = {name: np.asarray(inputs[name], dtype) for name, dtype in self._dtypes.items()}
        try:
            return dict(zip(self._outputs, self._session.run(None, feed), strict=True))
        except Exception as error:
            raise KilnError(f"onnxruntime cannot run the ONNX file (are its `input_shapes` right?): {error}") from None
