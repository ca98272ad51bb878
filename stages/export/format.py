"""What a file in stages/formats says about a fork's format."""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.containers import Container
from modelkiln_runtime.format.manifest import Checks
from modelkiln_runtime.format.signature import Signature
from stages import formats
from stages.protocol.compile import Compiled
from stages.protocol.export import FORMATS, OfFormat
from stages.protocol.export import Subject as Subject
from stages.protocol.messages import Context
from stages.protocol.params import File
from stages.protocol.validate import Validation

MODEL = "{model}"  # in a file's name, stands for the model's, so that the bytes are shared by models of any name
OWN = "model"  # the unit that is compiled for the export alone


@dataclass(frozen=True)
class ExportContext(Context):
    """What a CustomExport works from."""

    sources: dict[str, File]  # each component's folder, which holds model.onnx
    units: dict[str, Compiled]
    validations: dict[str, Validation]  # by unit; empty while the files are written

    @property
    def inputs(self) -> dict[str, Path]:
        """The same files, as onnx:<component>, artifact:<unit> and capture:<unit>."""
        files = {f"onnx:{name}": folder for name, folder in self.sources.items()}
        for name, unit in self.units.items():
            files |= {f"artifact:{name}": unit.artifact, f"capture:{name}": unit.capture}
        return {name: file.path for name, file in files.items()}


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
    """A format that is no pickle."""

    @abstractmethod
    def write(self, context: ExportContext, subject: Subject, folder: Path) -> None: ...

    @abstractmethod
    def validate(self, context: ExportContext, subject: Subject, folder: Path) -> Checks:
        """Runs in a new process, and raises a KilnError where a check fails."""


def need_cameras(subject: Subject) -> None:
    if not subject.cameras:
        raise KilnError("it holds a warp for each camera, and the model has no `cameras`")


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(formats.__path__)]


def class_of(name: str) -> type[Export]:
    found: type[Export] = importlib.import_module(f"{FORMATS}.{name}").FORMAT
    return found


def export_of(params: OfFormat) -> Export:
    return class_of(params.format)(**params.options)
