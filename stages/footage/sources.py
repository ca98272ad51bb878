"""Opens footage as a stream of pictures: a video, a picture, or a folder of pictures."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

from modelkiln_runtime.errors import KilnError
from stages.footage import stills
from stages.footage.picture import RATE, Note, Picture
from stages.protocol.extras import install_hint
from stages.protocol.segments import device_name

_VIDEO_SUFFIXES = ".avi .h264 .h265 .hevc .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ts .webm"


def pictures(source: Path, note: Note) -> Iterator[Picture]:
    """Yields `RATE` pictures to the second, all of one size. Each is decoded while the one before it is used."""
    stream = _pictures(source, note)
    with ThreadPoolExecutor(1) as thread:
        first, coming = None, thread.submit(next, stream, None)
        while picture := coming.result():
            coming, first = thread.submit(next, stream, None), first or picture
            if picture.size != first.size:
                where = f"{picture.file} is {picture.size}, and {first.file.name} is" if first.file else None
                raise KilnError(f"{where or f'{source} changes its size from'} {first.size}: give frames of one camera")
            yield picture


def video_module(purpose: str) -> ModuleType:
    try:
        from stages.footage import video  # PyAV is an extra
    except ModuleNotFoundError:
        raise KilnError(f"{purpose} needs PyAV: {install_hint('footage')}") from None
    return video


def _pictures(source: Path, note: Note) -> Iterator[Picture]:
    for path in _files_in(source, note) if source.is_dir() else [source]:
        if not path.is_file():  # reading a pipe could wait for ever
            raise KilnError(f"{path} is not a file: name a video, a picture or a folder")
        if stills.is_picture(path):
            yield from stills.pictures(path, note)
        else:  # a device's log counts the frames of its videos, so none may be dropped or repeated
            video = video_module(f"reading {path.name}")
            yield from (video.frames if device_name(path) else video.paced_frames)(path, note)


def _files_in(folder: Path, note: Note) -> list[Path]:
    """Returns the folder's pictures, in the order of the numbers in their names, or else its one video."""
    images, videos = list[Path](), list[Path]()
    for path in sorted(folder.iterdir(), key=lambda x: (re.sub(r"\d+", lambda n: n[0].zfill(32), x.name), x.name)):
        is_video = path.suffix.lower() in _VIDEO_SUFFIXES.split()
        if not path.name.startswith(".") and (is_video or stills.is_picture(path)):
            if path.is_file():
                (videos if is_video else images).append(path)
            else:
                note(f"skipping {path}, which is not a file")
    has_only_thumbnails = len(images) <= len(videos) or all(
        any(image.name.startswith(f"{video.stem}.") for video in videos) for image in images
    )
    if not videos or not has_only_thumbnails:
        if not images:
            raise KilnError(
                f"{folder} holds no pictures, no video and no segment: "
                "name a video, a picture, a folder of pictures, or the folder of a segment or a route"
            )
        if len(images) > 1:
            beside = f", and skipping {videos[0].name}" if videos else ""
            note(f"taking the {len(images)} pictures in {folder.name} for {RATE} frames a second{beside}")
        return images
    if len(videos) > 1:
        raise KilnError(f"{folder} holds {len(videos)} videos: name one, such as {videos[0]}")
    if images:
        note(f"taking {videos[0].name}, and {images[0].name} for its thumbnail")
    return videos
