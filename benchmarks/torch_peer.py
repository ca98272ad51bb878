"""Runs an ONNX graph with PyTorch and cuDNN as one CUDA graph. It knows the operators of the benchmark's models."""

import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from torch.nn import functional

from benchmarks.timing import Variant, onnxruntime_variant, report

LAYOUTS = {"PyTorch, CUDA graph": False, "PyTorch, CUDA graph, channels last": True}
_DTYPES = {onnx.TensorProto.FLOAT: torch.float32, onnx.TensorProto.FLOAT16: torch.float16}
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "BatchNormalization": lambda x, gain, shift, mean, variance, epsilon=1e-5, **_: functional.batch_norm(
        x, mean, variance, gain, shift, eps=epsilon
    ),
    "Cast": lambda x, to: x.to(_DTYPES[to]),
    "Clip": torch.maximum,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": lambda x, weights, bias=None, *, strides, pads, group, **_: functional.conv2d(
        x, weights, bias, strides, pads[:2], groups=group
    ),
    "Div": torch.div,
    "Expand": lambda x, shape: x.expand(shape),
    "Flatten": lambda x, axis=1: x.flatten(axis),
    "Gather": lambda x, rows, axis: _evenly_spaced(x, axis, rows),
    "GatherND": lambda x, places: x[tuple(*places)][None],
    "Gelu": lambda x, approximate: functional.gelu(x, approximate=approximate.decode()),
    "Gemm": lambda x, weights, bias, transB=0, **_: torch.addmm(bias, x, weights.T if transB else weights),
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "Identity": lambda x: x,
    "LayerNormalization": lambda x, gain, shift, **_: functional.layer_norm(x, gain.shape, gain, shift),
    "MatMul": torch.matmul,
    "Mul": torch.mul,
    "ReduceL2": lambda x, axes: torch.linalg.vector_norm(x, dim=axes, keepdim=True),
    "ReduceMean": lambda x, axes: x.mean(axes, keepdim=True),
    "Relu": torch.relu,
    "Reshape": torch.reshape,
    "Sigmoid": torch.sigmoid,
    "Slice": lambda x, starts, stops, axes: x.narrow(axes[0], starts[0], stops[0] - starts[0]),
    "Softmax": lambda x, axis: x.softmax(axis),
    "Sub": torch.sub,
    "Transpose": lambda x, perm: x.permute(perm),
    "Where": torch.where,
}


def _evenly_spaced(x: Any, axis: int, rows: list[int]) -> Any:
    return x[(slice(None),) * axis + (slice(rows[0], rows[-1] + 1 or None, rows[1] - rows[0]),)]


def network(path: Path, channels_last: bool) -> Callable[[Mapping[str, Any]], Any]:
    """The function from a graph's inputs, on the GPU, to its first output."""
    graph, weights = onnx.load(path).graph, dict[str, Any]()
    for tensor in graph.initializer:
        array = numpy_helper.to_array(tensor)
        is_shape = array.dtype == "int64"
        weights[tensor.name] = array.tolist() if is_shape else laid_out(torch.tensor(array).cuda(), channels_last)

    def forward(inputs: Mapping[str, Any]) -> Any:
        values = {**weights, **inputs}
        for node in graph.node:
            attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
            values[node.output[0]] = _OPERATORS[node.op_type](*(values[name] for name in node.input), **attributes)
        return values[graph.output[0].name].float()

    return forward


def laid_out(value: Any, channels_last: bool) -> Any:
    return value.to(memory_format=torch.channels_last) if channels_last and value.ndim == 4 else value


def captured(work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """A function that replays the work as one CUDA graph and waits for it, and what the work gives."""
    for _ in range(3):  # cuDNN picks its algorithms, which it cannot do during a capture
        work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = work()

    def replay(alive: object = work) -> None:  # the graph holds only the addresses of its inputs
        graph.replay()
        torch.cuda.synchronize()

    return replay, output


def _variant(path: Path, feed: Mapping[str, NDArray[Any]], channels_last: bool) -> Variant:
    inputs = {name: laid_out(torch.tensor(array).cuda(), channels_last) for name, array in feed.items()}
    replay, output = captured(partial(network(path, channels_last), inputs))
    return Variant(replay, lambda: output.cpu().numpy())


def main(path: Path, rounds: int) -> None:
    torch.backends.cudnn.benchmark = True
    feed, reference = onnxruntime_variant(path)
    variants = {name: _variant(path, feed, channels_last) for name, channels_last in LAYOUTS.items()}
    report(variants, reference.output(), rounds, time.perf_counter)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
