"""Loads pickles into stock tinygrad and times them beside their CPU peer: `SUBJECT ROUNDS NAME PICKLE ...`.

The subject is an ONNX file, or `warp`.
"""

import importlib.util
import pickle
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import Device, Tensor

from benchmarks.timing import Array, Variant, onnxruntime_variant, report
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.format.signature import warp_signature
from modelkiln_runtime.run import samples
from stages.tools.matrix.stock import arguments

CAMERA, MODEL_SIZE = (1928, 1208), (512, 256)


def _loaded(path: Path, inputs: Mapping[str, Tensor]) -> Variant:
    jit, device = pickle.loads(path.read_bytes()), Device[Device.DEFAULT]

    def step() -> None:
        jit(**inputs)
        device.synchronize()

    return Variant(step, lambda: jit(**inputs).numpy())


def _opencv_warp(feed: Mapping[str, Array]) -> Variant:
    import cv2

    cv2.setNumThreads(1)
    layout, (width, height) = nv12_layout(*CAMERA), MODEL_SIZE
    flags: dict[str, Any] = {"flags": cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP, "borderMode": cv2.BORDER_REPLICATE}
    output = np.empty((2, 6, height // 2, width // 2), np.uint8)

    def step() -> None:
        for image, prefix in zip(output, ("", "big_"), strict=True):
            frame, matrix = feed[f"{prefix}frame"], feed[f"{prefix}tfm"]
            rows = frame[: layout.uv_offset + layout.stride * layout.chroma_rows].reshape(-1, layout.stride)
            luma = cv2.warpPerspective(rows[: layout.height, : layout.width], matrix, MODEL_SIZE, **flags)
            image[0], image[1], image[2], image[3] = luma[::2, ::2], luma[1::2, ::2], luma[::2, 1::2], luma[1::2, 1::2]
            pairs = rows[layout.luma_rows :].reshape(-1, layout.stride // 2, 2)[
                : layout.height // 2, : layout.width // 2
            ]
            halved = matrix * np.array([[1, 1, 0.5], [1, 1, 0.5], [2, 2, 1]])
            image[4:] = cv2.warpPerspective(pairs, halved, (width // 2, height // 2), **flags).transpose(2, 0, 1)

    return Variant(step, lambda: output)


def main(subject: str, rounds: int, pickles: Mapping[str, Path]) -> None:
    on_cpu = Device.DEFAULT == "CPU"
    if subject == "warp":
        feed = samples.sample(warp_signature("driving_warp", CAMERA, MODEL_SIZE))
        inputs = {
            name: Tensor(array, device="NPY" if "tfm" in name else None).realize() for name, array in feed.items()
        }
        peers = {"OpenCV, one thread": _opencv_warp(feed)} if importlib.util.find_spec("cv2") else {}
    else:
        feed, peer = onnxruntime_variant(Path(subject))
        inputs, peers = arguments(feed), {"onnxruntime, one thread": peer}
    variants = {name: _loaded(path, inputs) for name, path in pickles.items()}
    expected = (next(iter(variants.values())) if subject == "warp" else peer).output()
    # All the work of a CPU is on this thread, whose own time leaves out the machine's other jobs.
    report(variants | (peers if on_cpu else {}), expected, rounds, time.thread_time if on_cpu else time.perf_counter)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), dict(zip(sys.argv[3::2], map(Path, sys.argv[4::2]), strict=True)))
