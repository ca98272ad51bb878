"""Footage for tests: a picture that the camera moves into, written as a comma device writes a drive."""

import os
from pathlib import Path

import av
import numpy as np
from PIL import Image

_KINDS = {
    ".hevc": ("hevc", "libx265", {"x265-params": "log-level=none:bframes=0:keyint=20:pools=none"}),
    ".ts": ("mpegts", "libx264", {"g": "15", "coder": "ac"}),
    ".mp4": ("mp4", "libx264", {}),
}


def road():
    """The real road frame where it is at hand, and patches of colour elsewhere."""
    path = Path(os.environ.get("MODELKILN_TEST_DATA", ""), "road_1164x874.png")
    if path.is_file():
        return Image.open(path).convert("RGB")
    return Image.fromarray(np.random.default_rng(0).integers(0, 255, (18, 24, 3), np.uint8)).resize((1164, 874))


def approach(size, count):
    picture = road()
    for frame in range(count):
        left, top = (side * (1 - 0.99**frame) / 2 for side in picture.size)
        yield picture.resize(size, box=(left, top, picture.width - left, picture.height - top), resample=Image.BILINEAR)


def write_clip(path, pictures, rate=20, **container_options):
    """The suffix tells the kind: bare HEVC, H.264 in MPEG-TS, or MP4."""
    kind, codec, options = _KINDS[path.suffix]
    pictures = list(pictures)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", format=kind, container_options=container_options) as container:
        stream = container.add_stream(codec, rate=rate, options={"preset": "ultrafast", **options})
        stream.width, stream.height = pictures[0].size
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
    return path
