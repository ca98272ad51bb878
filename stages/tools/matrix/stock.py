"""`stock MODEL.onnx OUT.pkl`: the stock recipe. JITBEAM in the environment adds its search."""

import hashlib
import pickle
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tinygrad import Device, Tensor, TinyJit
from tinygrad.dtype import _to_np_dtype

from modelkiln_runtime.run.onnx_reader import onnx
from stages.compile.numbering import number_buffers_from


def arguments(feed: Mapping[str, NDArray[Any]]) -> dict[str, Tensor]:
    """Makes tensors as forks pass them: images on the device, all else in host memory, and no float16."""
    return {
        name: Tensor(
            array.astype(np.float32) if array.dtype == np.float16 else array, device=None if "img" in name else "NPY"
        ).realize()
        for name, array in feed.items()
    }


def main(source: Path, destination: Path, read: Callable[[Path], Any] = onnx.OnnxRunner) -> None:
    number_buffers_from(hashlib.sha256(bytes(destination)).hexdigest())  # so that it can be loaded beside another
    runner = read(source)

    def network(**inputs: Tensor) -> Tensor:
        feed = {name: value.to(Device.DEFAULT).cast(runner.graph_inputs[name].dtype) for name, value in inputs.items()}
        return next(iter(runner(feed).values())).cast("float32").contiguous().realize()  # type: ignore[no-any-return]

    jit = TinyJit(network, prune=True)
    specs = runner.graph_inputs
    inputs = arguments({name: np.ones(spec.shape, _to_np_dtype(spec.dtype)) for name, spec in specs.items()})
    for _ in range(2):
        jit(**inputs)
    destination.write_bytes(pickle.dumps(jit))
    pickle.loads(destination.read_bytes())(**inputs).numpy()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
