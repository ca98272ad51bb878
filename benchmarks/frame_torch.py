"""`python -m benchmarks.frame_torch ROUNDS RELEASE VISION POLICY`: a split model's frame as one PyTorch CUDA graph.

The graph holds the upload of the small inputs, the warp, the history, both networks and the download. Frames on the
host are cropped, and outputs are parsed, by the runtime's own code. A crop's rows go up whole. No input is checked.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import torch_peer
from benchmarks.frame_steps import CAMERA, report
from modelkiln_runtime import nv12_layout
from modelkiln_runtime.fast.cropping import as_rows, windows
from modelkiln_runtime.format.families import FEATURES, PULSE, ROAD, WIDE, Wiring, wire
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.run.outputs import OutputParser, Parsed
from modelkiln_runtime.run.samples import Array

_LAYOUT = nv12_layout(*CAMERA)


class _Warp:
    """Both cameras and all planes in one gather."""

    def __init__(self, width: int, height: int) -> None:
        rows, columns = np.mgrid[0:height:2, 0:width:2].reshape(2, -1)
        corners = ((0, 0), (0, 1), (1, 0), (1, 1), (0, 0), (0, 0))
        points = np.hstack([(columns + x, rows + y, np.ones_like(rows)) for x, y in corners])
        last = (_LAYOUT.width - 1, _LAYOUT.height - 1)
        luma = (1, 0, *last, 1, _LAYOUT.stride, 0)
        chroma = [(0.5, 0, last[0] // 2, last[1] // 2, 2, _LAYOUT.stride, _LAYOUT.uv_offset + v) for v in (0, 1)]
        traits = torch.tensor(np.repeat([luma] * 4 + chroma, len(rows), 0).T.copy(), dtype=torch.float32).cuda()
        self._scale, self._first, self._last, self._steps, self._start = traits.split((1, 1, 2, 2, 1))
        self._points, self._shape = torch.tensor(points, dtype=torch.float32).cuda(), (2, 6, height // 2, width // 2)

    def __call__(self, frames: Any, matrices: Any) -> Any:
        projected = matrices @ self._points
        nearest = (projected[:, :2] / projected[:, 2:] * self._scale).round().clamp(self._first, self._last)
        return frames.gather(1, ((nearest * self._steps).sum(1) + self._start).long()).reshape(self._shape)


class TorchModel:
    def __init__(self, wiring: Wiring, paths: tuple[str, ...], channels_last: bool) -> None:
        self._wiring, self._channels_last, self._parse = wiring, channels_last, OutputParser(wiring.interfaces)
        self._networks = [torch_peer.network(Path(path), channels_last) for path in paths]
        self._warp = _Warp(*wiring.model_size)
        self._staging = torch.zeros((2, _LAYOUT.size), dtype=torch.uint8).pin_memory()
        self._frames, self._small = self._staging.cuda(), torch.ones(18 + 8 + 2).pin_memory()
        self._outputs = torch.zeros(sum(each.width for each in wiring.interfaces.values())).pin_memory()
        self._staged, self._packed, self._raw = self._staging.numpy(), self._small.numpy(), self._outputs.numpy()
        self._queues = {
            queue: torch.from_numpy(np.zeros(queue.spec.shape, queue.spec.dtype)).cuda() for queue in wiring.queues
        }
        self._replay, _ = torch_peer.captured(self._frame)

    def reset(self) -> None:
        self._last_desire = np.zeros(8, np.float32)
        for rows in self._queues.values():
            rows.zero_()

    def _frame(self) -> None:
        matrices, pulse, traffic = self._small.cuda(non_blocking=True).split((18, 8, 2))
        warped, (vision, policy) = self._warp(self._frames, matrices.reshape(2, 3, 3)), self._networks
        seen = vision(self._advanced({ROAD: warped[0], WIDE: warped[1]}))[0]
        history = self._advanced({PULSE: pulse, FEATURES: seen[slice(*self._wiring.features or ())]})
        planned = policy(history | {"traffic_convention": traffic[None].half()})[0]
        self._outputs.copy_(torch.cat((seen, planned)), non_blocking=True)

    def _advanced(self, newest: dict[str, Any]) -> dict[str, Any]:
        inputs = {}
        for queue, rows in self._queues.items():
            if queue.source in newest:
                rows.copy_(torch.cat((rows[1:], newest[queue.source].reshape(1, *rows.shape[1:]))))
                sampled = rows.unflatten(0, (-1, queue.stride)).amax(1) if queue.pooled else rows[:: queue.stride]
                spec = self._wiring.inputs[queue.feeds]
                value = sampled.reshape(spec.shape).to(getattr(torch, spec.dtype))
                inputs[queue.feeds] = torch_peer.laid_out(value, self._channels_last)
        return inputs

    def step(
        self, frame: Any, big: Any, tfm: Array, big_tfm: Array, desire: Array, traffic_convention: Array
    ) -> Parsed:
        for camera, (source, matrix) in enumerate(((frame, tfm), (big, big_tfm))):
            if isinstance(source, torch.Tensor):
                self._frames[camera].copy_(source)
                continue
            for rows, columns in windows(matrix, _LAYOUT, self._wiring.model_size):
                as_rows(self._staged[camera], _LAYOUT)[rows, columns] = as_rows(source, _LAYOUT)[rows, columns]
                start, stop = rows.start * _LAYOUT.stride, rows.stop * _LAYOUT.stride
                self._frames[camera, start:stop].copy_(self._staging[camera, start:stop], non_blocking=True)
        pulse = np.where(desire - self._last_desire > 0.99, desire, 0)
        pulse[0], self._last_desire = 0, desire
        np.concatenate((tfm.ravel(), big_tfm.ravel(), pulse, traffic_convention), out=self._packed)
        self._replay()
        raw, width = self._raw.copy(), self._wiring.interfaces["vision"].width
        return self._parse({"vision": raw[:width], "policy": raw[width:]})


def main(rounds: str, folder: str, *paths: str) -> None:
    torch.backends.cudnn.benchmark = True
    with Release(folder) as release:
        wiring = wire(release.manifest.interfaces, release.manifest.model_size, release.manifest.frame_skip)
    models = {name: TorchModel(wiring, paths, channels_last) for name, channels_last in torch_peer.LAYOUTS.items()}
    report(models, lambda array: torch.from_numpy(array).cuda(), int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
