"""Tells where the footage that a user names lies: on this machine, or on a target's device."""

import contextlib
import hashlib
import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from pipeline.plan.paths import FOOTAGE_COPIES
from pipeline.plan.step import Step
from pipeline.registry.sources import resolve_path
from pipeline.target.target import Target
from stages.protocol.segments import segments_of


@dataclass(frozen=True)
class OnDevice:
    target: str
    path: str  # there


@dataclass(frozen=True)
class Footage:
    path: Path  # on this machine. For footage on a device, this is where its copy goes.
    origin: OnDevice | None = None

    @classmethod
    def named(cls, text: str, start: Path, target: Target) -> "Footage":
        """`TARGET:/path` lies on that target's device. So does a whole path that is not here, if `target` has one."""
        path, named = resolve_path(start, text), re.fullmatch(r"([\w.-]+):(/.*)", text)
        if not (named or (target.ssh and text.startswith("/"))) or cls(path).is_here():
            return cls(path)
        device, remote = named.groups() if named else (target.name, text)
        origin = OnDevice(device, posixpath.normpath(remote))
        folder = hashlib.sha256(os.fsencode(f"{device}:{origin.path}")).hexdigest()[:12]
        return cls(target.root / FOOTAGE_COPIES / folder / posixpath.basename(origin.path), origin)

    def is_here(self) -> bool:
        return os.path.exists(self.start()[0])

    def start(self) -> tuple[Path, str]:
        """Returns the folder of a route's first segment, or else all the footage. A build need not hash the rest.

        Downloads from several segments may share a folder. Then the segment's name comes with it.
        """
        with contextlib.suppress(KilnError):  # the stage meets the error again
            for segment in () if self.origin else segments_of(self.path):
                for file in segment.files.values():
                    return file.parent, "" if file.parent.name == segment.name else segment.name
        return self.path, ""


@dataclass
class FootageStep(Step):
    footage: Footage | None = None  # a build first copies it, if it lies on a device
