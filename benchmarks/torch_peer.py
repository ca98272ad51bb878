"""Runs an ONNX graph with PyTorch and cuDNN as one CUDA graph. It knows the operators of the benchmark's models."""

import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from torch.nn import functional

from benchmarks.timing import Variant, onnxruntime_variant, report

_DTYPES = {onnx.TensorProto.FLOAT: torch.float32, onnx.TensorProto.FLOAT16: torch.float16}
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "BatchNormalization": lambda x, gain, shift, mean, variance, epsilon=1e-5, **_: functional.batch_norm(
        x, mean, variance, gain, shift, eps=epsilon
    ),
    "Cast": lambda x, to: x.to(_DTYPES[to]),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": lambda x, weights, bias=None, *, strides, pads, group, **_: functional.conv2d(
        x, weights, bias, strides, pads[:2], groups=group
    ),
    "Div": torch.div,
    "Flatten": lambda x, axis=1: x.flatten(axis),
    "Gelu": lambda x, approximate: functional.gelu(x, approximate=approximate.decode()),
    "Gemm": lambda x, weights, bias, transB=0, **_: torch.addmm(bias, x, weights.T if transB else weights),
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "Identity": lambda x: x,
    "LayerNormalization": lambda x, gain, shift, **_: functional.layer_norm(x, gain.shape, gain, shift),
    "Mul": torch.mul,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Sub": torch.sub,
}


def _captured(path: Path, feed: Mapping[str, NDArray[Any]], channels_last: bool) -> Variant:
    graph = onnx.load(path).graph
    arrays = {**{tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}, **feed}
    given = {name: torch.from_numpy(array.copy()).cuda() for name, array in arrays.items()}
    if channels_last:
        given |= {name: value.to(memory_format=torch.channels_last) for name, value in given.items() if value.ndim == 4}

    def forward() -> Any:
        values = dict(given)
        for node in graph.node:
            attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
            values[node.output[0]] = _OPERATORS[node.op_type](*(values[name] for name in node.input), **attributes)
        return values[graph.output[0].name].float()

    for _ in range(3):  # cuDNN picks its algorithms, which it cannot do during a capture
        forward()
    torch.cuda.synchronize()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        output = forward()

    def step(alive: object = given) -> None:  # the graph holds only the addresses of its inputs
        captured.replay()
        torch.cuda.synchronize()

    return Variant(step, lambda: output.cpu().numpy())


def main(path: Path, rounds: int) -> None:
    torch.backends.cudnn.benchmark = True
    feed, reference = onnxruntime_variant(path)
    layouts = {"PyTorch, CUDA graph": False, "PyTorch, CUDA graph, channels last": True}
    variants = {name: _captured(path, feed, channels_last) for name, channels_last in layouts.items()}
    report(variants, reference.output(), rounds, time.perf_counter)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
