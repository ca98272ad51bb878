"""Video files, through PyAV. Only footage that is video needs it."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from modelkiln_runtime.errors import KilnError

RATE = 20  # frames a second, at which models run

_TS_PACKET_BYTES = (188, 192)  # camcorders put a time code before each


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
    try:
        # Given a name, FFmpeg would take a colon in it for a protocol. A playlist may open nothing else either.
        with path.open("rb") as file, av.open(file, "r", container_options={"protocol_whitelist": "none"}) as container:
            if not container.streams.video:
                raise KilnError(f"{path} holds no video: name a video, a folder of pictures or a segment's folder")
            stream = container.streams.video[0]
            stream.codec_context.options = {"err_detect": "explode"}  # otherwise the decoder hides damage
            yield container, stream
    except (av.FFmpegError, OSError) as error:
        raise KilnError(f"{path} cannot be read as a video ({error.strerror}): copy it again") from None


def frames(path: Path) -> Iterator[Image.Image]:
    """Yields upright YCbCr pictures, with the camera's own values. A faster video is thinned to `RATE` a second."""
    if _is_cut_short(path):
        raise KilnError(f"{path} is truncated: copy it again")
    start, last_tick, count = None, None, 0
    with _opened(path) as (container, stream):
        for count, frame in enumerate(container.decode(stream), 1):
            if frame.is_corrupt:
                raise KilnError(f"{path} is damaged at frame {count}: copy it again")
            if frame.pts is not None:  # a bare stream has no times
                start = frame.time if start is None else start
                if (tick := round((frame.time - start) * RATE)) == last_tick:
                    continue
                last_tick = tick
            yield _picture(frame)
    if not count:
        raise KilnError(f"{path} holds no whole frame: copy it again")


def _picture(frame: av.VideoFrame) -> Image.Image:
    width, height = frame.width + frame.width % 2, frame.height + frame.height % 2
    planes = frame.to_ndarray(
        width=width, height=height, format="yuvj420p" if "yuvj" in frame.format.name else "yuv420p"
    )
    chroma = planes[height:].reshape(2, height // 2, width // 2).repeat(2, 1).repeat(2, 2)
    picture = Image.merge("YCbCr", [Image.fromarray(plane) for plane in (planes[:height], *chroma)])
    return picture.rotate(frame.rotation, expand=True)


def _is_cut_short(path: Path) -> bool:
    """Looks at the file's end, which a reader of its first frames would not reach."""
    with _opened(path) as (container, stream):
        kind, is_hevc = container.format.name, stream.codec_context.name == "hevc"
    if kind == "mpegts" and all(path.stat().st_size % size for size in _TS_PACKET_BYTES):
        return True
    if (ending := _ending(path)) is None:
        return True
    # The HEVC decoder reads past the end of a truncated frame without complaint. So a frame is truncated if padding
    # changes how it decodes.
    return is_hevc and kind in ("hevc", "mpegts") and _ending(path, padding=b"\xa5" * 64) != ending


def _ending(path: Path, padding: bytes = b"") -> str | None:
    """A digest of the last frames, or None if some are missing or the last does not decode."""
    with _opened(path) as (container, stream):
        earlier: list[av.Packet[Any]] = []
        latest: list[av.Packet[Any]] = []
        count = 0
        for packet in container.demux(stream):
            if packet.size:
                earlier, latest = (latest, []) if packet.is_keyframe else (earlier, latest)
                latest.append(packet)
                count += 1
        if not latest:
            return ""
        if latest[-1].is_corrupt or ("mp4" in container.format.name and count < stream.frames):
            return None
        digest = hashlib.sha256()
        for packet in (*earlier, *latest[:-1]):
            with contextlib.suppress(av.FFmpegError):  # the first of these may refer to frames before them
                stream.decode(packet)
        try:
            for frame in (*stream.decode(av.Packet(bytes(latest[-1]) + padding)), *stream.decode(None)):
                digest.update(frame.to_ndarray(format="gray").tobytes())
        except av.FFmpegError:
            return None
        return digest.hexdigest()


@contextlib.contextmanager
def writing(path: Path, size: tuple[int, int]) -> Iterator[Callable[[Image.Image], None]]:
    """Yields a function that appends a picture to an MP4 file."""
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=RATE, options={"preset": "veryfast"})
        stream.width, stream.height = (side + side % 2 for side in size)
        yield lambda picture: container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24")))
        container.mux(stream.encode())
