"""Holds our CUDA kernels against onnxruntime: `gpu|simulator own|orin [CASE...]`. It prints the kernels of each case.

On a GPU, each product then runs again with other divisions of its work, chosen at random.
"""

import json
import random
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from tinygrad import Device, Tensor
from tinygrad.uop.ops import KernelInfo

from modelkiln_runtime.run.onnx_reader import onnx as reader
from stages.accelerate.cuda import fusing, nvrtc, tiles
from stages.accelerate.cuda.kernel import Gpu
from stages.toolchain import operators
from tests.support import cuda_simulator
from tests.support.cuda_cases import CASES, CONSTANTS

_TOLERANCES = {"float16": 3e-3, "float32": 3e-6}  # as a share of the largest value
_OTHER_DIVISIONS = 6
_ORIN = Gpu("sm_87", is_hopper=False, shared=48 * 1024)


def _arrays(text):
    """Values that float16 holds exactly. A weight named p is positive, and u or v near 1."""
    generator, arrays = np.random.default_rng(0), {}
    for name in dict.fromkeys(re.findall(r"\b[xwuvp](?:_\d+)+", text)):
        values = generator.normal(size=(shape := tuple(map(int, name.split("_")[1:]))))
        fan_in = np.prod(shape[1:]) if len(shape) == 4 else max(shape)
        arrays[name] = {"x": values, "w": values / fan_in**0.5}.get(name[0], 1 + abs(values) / 4).astype("float16")
    return arrays | {name: np.array(value) for name, value in CONSTANTS.items() if re.search(rf"\b{name}\b", text)}


def _model(text, dtype):
    arrays = {name: each.astype(dtype) if each.dtype.kind == "f" else each for name, each in _arrays(text).items()}
    inputs = {name: arrays.pop(name) for name in list(arrays) if name.startswith("x_")}
    element = {"float16": "float16", "float32": "float"}[dtype]
    declared = ", ".join(f"{element}{list(each.shape)} {name}" for name, each in inputs.items())
    graph = f"layers ({declared}) => (float result) {{ {text} result = Cast<to = 1>(y) }}"
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 17, "com.microsoft": 1]>' + graph)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in arrays.items())
    return model.SerializeToString(), inputs


def check(case, dtype, gpu):
    """Gives the names of our kernels that the result depends on, so one is missing if tinygrad does its work."""
    whole, inputs = _model(CASES[case].replace("Contiguous", "Identity"), "float32")
    (expected,) = onnxruntime.InferenceSession(whole).run(None, inputs)
    model, inputs = _model(CASES[case], dtype)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(operators.readable(model))
        tensors = {name: Tensor(each).realize() for name, each in inputs.items()}
        result = fusing.fused(reader.OnnxRunner(path), tensors, Device.DEFAULT, gpu)["result"]
        names = {node.arg.name for node in result.uop.toposort() if isinstance(node.arg, KernelInfo)}
        found = result.numpy()
    error = np.abs(found - expected).max() / np.abs(expected).max()
    assert found.shape == expected.shape and error <= _TOLERANCES[dtype], f"{case} in {dtype} is off by {error:.2g}"
    return sorted(name for name in names if not name.startswith("copy"))


def main(where, form, *cases):
    generator, kernels = random.Random(0), {}
    if where == "simulator":
        cuda_simulator.install()
        gpu = _ORIN
    else:
        gpu = nvrtc.gpu_of(Device[Device.DEFAULT].arch)
        gpu = replace(_ORIN, arch=gpu.arch) if form == "orin" else gpu
    for case in cases or CASES:
        for dtype in _TOLERANCES:
            kernels[f"{case} {dtype}"] = check(case, dtype, gpu)
            with mock.patch.object(tiles, "best", lambda *given: generator.choice(list(tiles.candidates(*given)))):
                for _ in range(_OTHER_DIVISIONS * (where == "gpu")):
                    check(case, dtype, gpu)
    print(json.dumps(kernels))


if __name__ == "__main__":
    main(*sys.argv[1:])
