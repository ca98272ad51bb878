"""What an artifact was built with, and how a tinygrad is told from another."""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..files import file_sha256
from .devices import Dev, is_shared
from .tinygrad_tree import OUTSIDE_READER, Tree

NO_COMPILER = "OpenCL source only"  # in `compiler`: the kernels can be validated, but no device can load them
STAND_IN = "standing in for QCOM"  # in `compiler`: another device validates, and its files are no release


@dataclass(frozen=True)
class Toolchain:
    tinygrad: str  # its fingerprint
    device: str  # tinygrad's name for it, as for the warp's
    warp_device: str
    arch: str
    compiler: str
    env: dict[str, str]
    libraries: dict[str, str]
    cpu_features: tuple[str, ...] = ()  # what a processor needs in order to run its machine code
    cross: bool = False  # built without the device, so only host emulators of its kernels have run
    device_needs: tuple[str, ...] = ()  # what a cross-build's device needs besides NumPy and this tinygrad

    @property
    def dev(self) -> Dev:
        return Dev.parse(self.env.get("DEV", self.device))

    @property
    def processor(self) -> str:
        """The architecture that its machine code for a processor needs. It is empty where there is no such code.

        A GPU's artifacts have some if their warps run on the processor, or if a program there submits their kernels.
        """
        return self.arch if self.device == "CPU" else self.dev.of("CPU").arch

    @property
    def devices(self) -> tuple[str, ...]:
        """The processor comes first, because opening a GPU may compile for it."""
        return tuple(dict.fromkeys((*(["CPU"] if self.processor else []), self.device, self.warp_device)))

    @property
    def allows_many_processes(self) -> bool:
        """Whether several processes may work on its devices at once."""
        return self.cross or self.device == "CPU" or is_shared((self.device, self.warp_device), self.env)

    @property
    def hardware(self) -> str:
        return f"{self.device} ({self.arch})"


def tinygrad_files(package: str, sha256: Callable[[str], str] = file_sha256) -> dict[str, str]:
    """The hash of each file of the package, less what Python, editors and git leave there, and of its ONNX reader."""
    files = {}
    for folder, folders, names in os.walk(package, followlinks=True):
        folders[:] = [name for name in folders if name != "__pycache__" and not name.startswith(".")]
        for name in names:
            if not name.startswith(".") and not name.endswith((".pyc", "~")):
                path = f"{folder}/{name}"
                files[path[len(package) + 1 :]] = sha256(path)
    tree = Tree(Path(package))
    if tree.reader == OUTSIDE_READER and os.path.exists(path := f"{package}/{OUTSIDE_READER}"):
        files[OUTSIDE_READER] = sha256(path)
    return files


def fingerprint(files: Mapping[str, str]) -> str:
    return hashlib.sha256("".join(f"{files[name]} {name}\n" for name in sorted(files)).encode()).hexdigest()
