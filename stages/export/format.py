"""What a file in stages/formats says about a fork's format."""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.containers import Container
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.manifest import Checks
from modelkiln_runtime.format.signature import Signature
from stages import formats
from stages.protocol.request import Request

MODEL = "{model}"  # in a file's name, stands for the model's, so that the bytes are shared by models of any name
OWN = "model"  # the unit that is compiled for the export alone


@dataclass(frozen=True)
class Subject:
    """The model that is exported."""

    wiring: Wiring
    cameras: tuple[tuple[int, int], ...]
    behavior_version: str | None
    sources: dict[str, str]  # component -> the sha256 of its ONNX file
    device: str
    warp_device: str
    name: str | None = None  # only where the format `holds_name`
    tinygrad_commit: str | None = None  # only where it `holds_commit`


@dataclass(frozen=True)
class Export:
    """A subclass's fields are the format's options in the registry, and each needs a default."""

    holds_name: ClassVar[bool] = False  # whether the model's name is in the files' bytes

    def holds_commit(self) -> bool:
        return False

    def compiles(self) -> Literal["step", "network"] | None:
        """What OWN is, if the format has it: the whole step, or the model's first network."""
        return None

    def units(self, components: Sequence[str], warps: Sequence[str]) -> Sequence[str]:
        """Those of the model's own units that the files hold."""
        return ()

    def check(self, subject: Subject) -> None:
        """Raises a KilnError for a model that does not fit."""

    def signature(self, subject: Subject) -> Signature | None:
        """What OWN is compiled for."""
        return None


@dataclass(frozen=True)
class Jit:
    """Stands for a unit's TinyJit."""

    unit: str


@dataclass(frozen=True)
class Selftest:
    """Stands for a unit's selftest digest."""

    unit: str


@dataclass(frozen=True)
class Pickle:
    content: Jit | dict[Any, Any]  # a Jit or a Selftest may be a value of this dict
    container: Container = "plain"

    def entries(self) -> dict[Any, Any]:
        """A bare JIT is under the key None."""
        return self.content if isinstance(self.content, dict) else {None: self.content}


class PickleExport(Export, ABC):
    """A format that only describes its files. They are then written and validated for it."""

    @abstractmethod
    def files(self, subject: Subject) -> dict[str, Pickle]: ...

    def consumer(self, content: Any) -> Signature | None:
        """How the fork calls OWN, worked out as the fork does it: from the loaded file, and from nothing else."""
        return None


class CustomExport(Export, ABC):
    """A format that is no pickle. Its requests have the inputs onnx:<component>, artifact:<unit> and capture:<unit>."""

    @abstractmethod
    def write(self, request: Request, subject: Subject, folder: Path) -> None: ...

    @abstractmethod
    def validate(self, request: Request, subject: Subject, folder: Path) -> Checks:
        """Runs in a new process, and raises a KilnError where a check fails."""


def need_cameras(subject: Subject) -> None:
    if not subject.cameras:
        raise KilnError("it holds a warp for each camera, and the model has no `cameras`")


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(formats.__path__)]


def module_of(name: str) -> str:
    return f"{formats.__name__}.{name}"


def class_of(name: str) -> type[Export]:
    found: type[Export] = importlib.import_module(module_of(name)).FORMAT
    return found


def export_of(params: Mapping[str, Any]) -> Export:
    return class_of(params["format"])(**params["options"])
