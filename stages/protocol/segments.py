"""Finds the segments of a comma device's drive by their files' names."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from modelkiln_runtime.errors import KilnError

# What a comma device calls each view's video, and the log. The best comes first.
VIDEOS = {"road": ("fcamera.hevc", "qcamera.ts"), "wide": ("ecamera.hevc",), "driver": ("dcamera.hevc",)}
LOGS = tuple(log + suffix for log in ("rlog", "qlog") for suffix in ("", ".zst", ".bz2"))
_ALL_FILES = (*(name for names in VIDEOS.values() for name in names), *LOGS)
_DEVICE_NAME = re.compile(f"(?<![A-Za-z])({'|'.join(map(re.escape, _ALL_FILES))})$")  # roadcamera.hevc is no dcamera
_NUMBERED = re.compile(r"(?:(.*)--)?([0-9]{1,6})")  # as in "0000002a--5f3c1d9e07--12", or "12" inside a route's folder


@dataclass(frozen=True)
class Segment:
    """One minute of a drive, which openpilot calls a route."""

    name: str
    files: dict[str, Path]  # by the name that a device gives each
    unreadable: tuple[Path, ...] = ()  # such as a link to nothing

    @property
    def route(self) -> str:
        return (match[1] or "") if (match := _NUMBERED.fullmatch(self.name)) else self.name

    @property
    def number(self) -> int:
        return int(match[2]) if (match := _NUMBERED.fullmatch(self.name)) else 0

    def video(self, view: str) -> str | None:
        """Names the view's video, or else the road camera's, which stands in for it."""
        return next((name for name in (*VIDEOS[view], *VIDEOS["road"]) if name in self.files), None)

    @property
    def used_files(self) -> dict[str, Path]:
        """This leaves out the small copy of a video that is there in full."""
        return {name: path for name, path in self.files.items() if name in (*map(self.video, VIDEOS), *LOGS)}


def segments_of(footage: Path) -> list[Segment]:
    """Returns the segments in order, or none if the footage is of another kind.

    It takes a segment's folder, a folder of one route's segments, or a path that ends in a route's or segment's name.
    """
    if os.path.isdir(footage):
        found = _in_folder(footage) or [
            each for path in _entries(footage) if _NUMBERED.fullmatch(path.name) for each in _in_folder(path)
        ]
    elif os.path.exists(footage):
        return []
    else:
        folders = [footage.parent, *(path for path in _entries(footage.parent) if path.name.startswith(footage.name))]
        found = [each for path in folders for each in _in_folder(path) if footage.name in (each.route, each.name)]
    if len(routes := sorted({each.route for each in found})) > 1:
        raise KilnError(f"{footage} holds {len(routes)} routes: name one, such as {footage / routes[-1]}")
    return sorted(found, key=lambda each: each.number)


def device_name(path: Path) -> str | None:
    """Returns what a device calls this file. A download has its segment's name in front of that."""
    return match[0] if (match := _DEVICE_NAME.search(path.name)) else None


def _in_folder(folder: Path) -> list[Segment]:
    groups: dict[str, dict[str, Path]] = {}
    for path in _entries(folder):
        if (name := device_name(path)) and (path.name == name or path.name.endswith(f"--{name}")):
            groups.setdefault(path.name.removesuffix(name).removesuffix("--") or folder.name, {})[name] = path
    return [
        Segment(
            name,
            {kind: path for kind, path in files.items() if os.path.isfile(path)},
            tuple(path for path in files.values() if not os.path.isfile(path)),
        )
        for name, files in groups.items()
    ]


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise KilnError(f"{folder} cannot be listed ({error.strerror}): check its path and permissions") from None
