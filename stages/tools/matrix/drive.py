"""`drive RELEASE ONNX...`: loads driving models side by side, and steps them in turn against onnxruntime.

The ONNX file is that of the model's first network. Validation has judged the kernels. This judges what the runtime does
around them under this tinygrad: frames as arrays and as tensors, history, states and outputs. A plain pickle
is also loaded and called as openpilot does it, with nothing of the runtime's.
"""

import multiprocessing
import pickle
import sys
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tinygrad import Tensor

import modelkiln_runtime
from modelkiln_runtime.check.warp_reference import wrong_driving_pixels
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.run.samples import Array

_FRAMES = 6  # more than the image history is long
_TOLERANCE = 0.03  # a share of the outputs' root mean square; another frame's outputs are off by about 1
_CAMERA = (64, 48)
_MATRIX = np.array([[0.91, 0.01, 2.3], [0.005, 1.37, 1.7], [0, 0, 1]], np.float32)
_GIVEN = {"traffic_convention": [[1.0, 0.0]], "action_t": [[0.2, 0.4]]}


@cache
def _bare(release: Path) -> Any:
    with Release(release) as opened:
        unit = opened.manifest.units.get("vision")
        return pickle.load(opened.read(unit.file)) if unit and unit.container == "plain" else None


def _as_a_fork(release: Path, feed: dict[str, Array]) -> Array | None:
    """This needs its own process: under older trees, a second copy of a pickle returns the first one's result."""
    jit = _bare(release)
    return jit(**{name: Tensor(array).realize() for name, array in feed.items()}).numpy() if jit else None


class _Drive:
    def __init__(self, release: Path, source: Path, fork: Executor) -> None:
        self._release, self._fork = release, fork
        self._model: Any = modelkiln_runtime.load(release)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        types = {"tensor(uint8)": np.uint8, "tensor(float16)": np.float16, "tensor(float)": np.float32}
        self._feed = {each.name: np.zeros(each.shape, types[each.type]) for each in self._session.get_inputs()}
        self._given = {name: value for name, value in _GIVEN.items() if name in self._model.input_shapes}
        self._seen = [np.zeros((2, 6, 16, 32), np.uint8)] * self._model.frame_skip

    def step(self, number: int, frames: list[Array]) -> None:
        model, layout = self._model, modelkiln_runtime.nv12_layout(*_CAMERA)
        passed: list[Any] = [Tensor(frame) for frame in frames] if number % 2 else frames
        if number == 3:  # a JIT refuses one tensor as two inputs
            frames, passed = frames[:1] * 2, passed[:1] * 2
        warped = model.warp(*passed, _MATRIX, _MATRIX)
        if any(wrong_driving_pixels(*pair, _MATRIX, layout) for pair in zip(warped, frames, strict=True)):
            raise KilnError(f"{model.name} warps frame {number} wrongly")
        part = model.output_slices["hidden_state"]
        found = {"the runtime": model.step(*passed, _MATRIX, _MATRIX, **self._given)["hidden_state"].reshape(-1)}
        expected = self._expected(warped).reshape(-1)[part].astype(np.float32)
        if (bare := self._fork.submit(_as_a_fork, self._release, self._feed).result()) is not None:
            found["a fork's loader"] = bare.reshape(-1)[part]
        for way, actual in found.items():
            if not np.abs(actual - expected).max() <= _TOLERANCE * np.sqrt(np.mean(expected**2)):
                raise KilnError(f"in {way}, {model.name} differs from onnxruntime at frame {number}")

    def _expected(self, warped: Array) -> Array:
        self._seen.append(warped)
        road, wide = np.concatenate([self._seen.pop(0), warped], axis=1)
        for name, value in {"new_img": warped, "img": road, "big_img": wide, **self._given}.items():
            if name in self._feed:
                self._feed[name][...] = value
        names = [each.name for each in self._session.get_outputs()]
        outputs: dict[str, Array] = dict(zip(names, self._session.run(names, self._feed), strict=True))
        self._feed |= {name: outputs[f"next_{name}"] for name in self._feed if f"next_{name}" in outputs}
        return outputs["outputs"]


def main(paths: list[Path]) -> None:
    random, size = np.random.default_rng(0), modelkiln_runtime.nv12_layout(*_CAMERA).size
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fork:
        drives = [_Drive(*pair, fork) for pair in zip(paths[::2], paths[1::2], strict=True)]
        for number in range(_FRAMES):
            for drive in drives:
                drive.step(number, [random.integers(0, 256, size, np.uint8) for _ in range(2)])


if __name__ == "__main__":
    try:
        main(list(map(Path, sys.argv[1:])))
    except KilnError as error:
        sys.exit(f"error: {error}")
