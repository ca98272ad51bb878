"""Remembers a device's toolchain, so that a command which runs no stage there needs no connection."""

import contextlib
import hashlib
import os

import msgspec

from modelkiln_runtime.files import read_sealed, write_sealed
from pipeline.registry.schema import Ssh
from pipeline.target.target import Target
from pipeline.target.toolchain import System

_FORMAT = "device 1"


class ToolchainCache:
    """One copy lies with the target's artifacts, and one in the local cache, where a new checkout finds it."""

    def __init__(self, target: Target, ssh: Ssh, path: str, cache: str) -> None:
        self._name = repr((_FORMAT, ssh.host, ssh.python, str(target.dev), target.warp_device))
        self._paths = (path, os.path.join(cache, "devices", hashlib.sha256(self._name.encode()).hexdigest()))

    def load(self) -> System | None:
        kept = next(filter(None, (read_sealed(path, self._name) for path in self._paths)), None)
        return msgspec.json.decode(kept, type=System) if kept else None

    def save(self, system: System) -> None:
        for path in self._paths:
            with contextlib.suppress(OSError):  # the next command then asks the device again
                write_sealed(path, self._name, msgspec.json.encode(system))
