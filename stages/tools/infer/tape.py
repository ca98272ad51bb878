"""A tape carries the steps of a replay to a device, which then needs no library but NumPy to run them.

Of each frame it holds only the bytes that a warp can read. It is a run of pickles, each of plain values.
"""

import pickle
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.run.samples import Array
from stages.process.channel import channel
from stages.tools.infer.step import Step, Warps


def write(path: Path, steps: Iterable[Step], picture_shape: tuple[int, ...]) -> None:
    warps, last = Warps(picture_shape), None
    places: list[Array] = []
    with path.open("wb") as file:
        for index, step in enumerate(steps):
            channel.progress(index, None, "frames decoded")
            new_masks = None
            if (found := warps.sources(step)) is not last:
                masks, last = np.zeros((len(found), nv12_layout(*step.camera).size), bool), found
                for mask, each in zip(masks, found, strict=True):
                    mask[each.offsets] = mask[each.tied_offsets] = True
                places = [np.flatnonzero(mask) for mask in masks]
                new_masks = [zlib.compress(np.packbits(mask).tobytes(), 1) for mask in masks]
            read = [frame[where].tobytes() for frame, where in zip(step.frames, places, strict=True)]
            keywords = {name: np.asarray(value).tolist() for name, value in step.keywords.items()}
            matrices = np.array(step.matrices).tolist()
            pickle.dump((step.camera, new_masks, read, matrices, keywords, step.is_pictured), file, 5)


def read(path: Path) -> Iterator[Step]:
    places: list[Array] = []
    frames: list[Array] = []
    with path.open("rb") as file:
        while file.peek(1):
            camera, new_masks, values, matrices, keywords, is_pictured = pickle.load(file)
            frames = frames or [np.zeros(nv12_layout(*camera).size, np.uint8) for _ in values]
            if new_masks:
                masks = (np.unpackbits(np.frombuffer(zlib.decompress(each), np.uint8)) for each in new_masks)
                places = [np.flatnonzero(mask.view(bool)) for mask in masks]
            for frame, where, own in zip(frames, places, values, strict=True):
                frame[where] = np.frombuffer(own, np.uint8)
            yield Step(camera, frames, list(np.array(matrices, np.float32)), keywords, is_pictured)
