"""Video files, through PyAV. Only footage that is video needs it."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from modelkiln_runtime.errors import KilnError
from stages.footage.picture import RATE, NoFrames, Note, Picture, at_model_rate

_PLANAR = ("yuv420p", "yuvj420p")  # the second has the full range of values, which a conversion would squeeze
# The quickest preset, with the two cheap tools that halve its files. A key frame every 2 s keeps seeking quick.
_ENCODING = {"preset": "ultrafast", "x264-params": "deblock=1:cabac=1", "crf": "24", "g": "40", "threads": "1"}


def frames(path: Path, note: Note) -> Iterator[Picture]:
    """Yields every whole frame once, upright and with the camera's own values."""
    return map(_picture, _decoded(path, note))


def paced_frames(path: Path, note: Note) -> Iterator[Picture]:
    """Yields `RATE` frames for each second of the video, whatever its own rate."""

    def timed() -> Iterator[tuple[float, float, Picture]]:
        for count, frame in enumerate(_decoded(path, note)):
            if frame.pts is None or not frame.time_base:
                note(f"{path.name} has no times: assuming {RATE} frames a second")
                yield count / RATE, 1 / RATE, _picture(frame)
            else:
                yield frame.time, float(frame.duration * frame.time_base), _picture(frame)

    return at_model_rate(timed(), path.name, note)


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
        raise NoFrames(f"{path} cannot be read as a video ({error.strerror}): copy it again") from None


def _decoded(path: Path, note: Note) -> Iterator[av.VideoFrame]:
    """A drive ends when the power does, so the last frame may be cut short. Damage before it is an error."""
    count = 0
    with _opened(path) as (container, stream):
        # The HEVC decoder reads past the end of a frame without complaint, and these formats do not give its length.
        hides_cuts = stream.codec_context.name == "hevc" and container.format.name in ("hevc", "mpegts")
        since_keyframe: list[av.Packet[Any]] = []
        packets = (packet for packet in container.demux(stream) if packet.size)
        for packet, following in itertools.pairwise(itertools.chain(packets, [None])):
            assert packet is not None
            if hides_cuts:
                since_keyframe = [packet] if packet.is_keyframe else [*since_keyframe, packet]
            try:
                if following is None and (packet.is_corrupt or (hides_cuts and _is_cut(since_keyframe, stream))):
                    raise EOFError
                decoded = stream.decode(packet)
            except (av.FFmpegError, EOFError):
                if following is not None:
                    raise KilnError(f"{path} is damaged at frame {count + 1}: copy it again") from None
                note(f"{path} ends within a frame: using the frames before it")
                decoded = []
            for frame in decoded + (stream.decode(None) if following is None else []):
                if not frame.is_corrupt:
                    count += 1
                    yield frame
                elif following is not None:
                    raise KilnError(f"{path} is damaged at frame {count + 1}: copy it again")
    if not count:
        raise NoFrames(f"{path} holds no whole frame: copy it again")


def _is_cut(packets: "Sequence[av.Packet[Any]]", stream: av.VideoStream) -> bool:
    """The last of these frames is cut short if padding changes how it decodes."""

    def digest(padding: bytes) -> bytes:
        decoder, found = av.CodecContext.create("hevc", "r"), hashlib.sha256()
        decoder.extradata, decoder.options = stream.codec_context.extradata, {"err_detect": "explode"}
        for packet in packets[:-1]:
            with contextlib.suppress(av.FFmpegError):  # the first of these may refer to frames before them
                decoder.decode(av.Packet(bytes(packet)))
        for frame in (*decoder.decode(av.Packet(bytes(packets[-1]) + padding)), *decoder.decode(None)):
            found.update(frame.to_ndarray(format="gray").tobytes())
        return found.digest()

    return digest(b"") != digest(b"\xa5" * 64)


def _picture(frame: av.VideoFrame) -> Picture:
    planar = frame if frame.format.name in _PLANAR else frame.reformat(format=_PLANAR["yuvj" in frame.format.name])
    planes = [
        np.frombuffer(memoryview(plane), np.uint8).reshape(-1, plane.line_size)[: plane.height, : plane.width]
        for plane in planar.planes
    ]
    # A phone stores what its sensor saw, with a matrix that turns and mirrors it.
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        (a, b), (c, d) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]
        if abs(b) > abs(a):
            planes, a, d = [plane.T for plane in planes], c, b
        planes = [plane[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1] for plane in planes]
    return Picture(tuple(planes))


@contextlib.contextmanager
def writing(path: Path, size: tuple[int, int]) -> Iterator[Callable[[Image.Image], None]]:
    """Yields a function that appends a picture to an MP4 file."""
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=RATE, options=_ENCODING)
        stream.width, stream.height = (side + side % 2 for side in size)
        yield lambda picture: container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24")))
        container.mux(stream.encode())
