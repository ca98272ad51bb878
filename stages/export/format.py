"""The classes with which a file in stages/forks describes a fork's format."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.containers import Container
from modelkiln_runtime.format.manifest import Checks, warp_unit
from modelkiln_runtime.format.signature import Signature
from stages.export import plugins
from stages.protocol.capabilities import Capability
from stages.protocol.compile import Compiled
from stages.protocol.drive import Course
from stages.protocol.export import Camera as Camera
from stages.protocol.export import OfFormat, format_modules
from stages.protocol.export import Subject as Subject
from stages.protocol.messages import Context
from stages.protocol.params import File
from stages.protocol.validate import Validation

MODEL = "{model}"  # a file's name holds this in place of the model's id, so models of any id share the cached bytes
ModelKind = Literal["driving", "dmonitoring", "network"]
OWN = "model"  # the name of the unit that is compiled for the export alone


@dataclass(frozen=True)
class ExportContext(Context):
    """What a CustomExport works from."""

    sources: dict[str, File]  # each component's folder, which holds model.onnx
    units: dict[str, Compiled]
    validations: dict[str, Validation]  # by unit; empty while the files are written
    course: Course | None = None  # the model's drive, while a format that has `drives` is validated

    @property
    def inputs(self) -> dict[str, Path]:
        """The same files, as onnx:<component>, artifact:<unit> and capture:<unit>."""
        files = {f"onnx:{name}": folder for name, folder in self.sources.items()}
        for name, unit in self.units.items():
            files |= {f"artifact:{name}": unit.artifact, f"capture:{name}": unit.capture}
        return {name: file.path for name, file in files.items()}


@dataclass(frozen=True)
class Own:
    """A unit that is compiled for the export alone: the fused model (`step`), its first network, or a warp."""

    like: Literal["step", "network", "warp"]
    camera: Camera | None = None  # a fused model that is given a camera includes that camera's warp


def own_warps(cameras: Sequence[Camera]) -> dict[str, Own]:
    return {warp_unit(camera): Own("warp", camera) for camera in cameras}


def own_steps(cameras: Sequence[Camera]) -> dict[str, Own]:
    return {f"{OWN}_{width}x{height}": Own("step", (width, height)) for width, height in cameras}


@dataclass(frozen=True)
class Export:
    """The base of every format. A subclass's fields are its options in the registry, and each needs a default."""

    holds_name: ClassVar[bool] = False  # whether the model's name is in the files' bytes
    checks_zeros: ClassVar[bool] = False  # whether the fork refuses a model whose pose is unsound on all-zero inputs
    takes: ClassVar[tuple[ModelKind, ...]] = ("driving",)  # the models that get it from the registry's `defaults`

    def variant(self, components: Sequence[str]) -> "Export":
        """The export that does the work. A format returns another class where its options or the model need one."""
        return self

    def chunked(self) -> tuple[str, ...] | None:
        """Patterns of the files that the fork reads in chunks, whatever their size. It reads the others whole.

        With None, the model's `split` decides. The export's own `split` always does.
        """
        return None

    def scheme(self) -> Literal["parts", "chunks"] | None:
        """How an oversized file must be cut, if the fork can download it in only one way."""
        return None

    def holds_commit(self) -> bool:
        """Whether the files state tinygrad's commit."""
        return False

    def needs(self) -> Sequence[Capability]:
        """The capabilities without which its files cannot be written."""
        return ()

    def compiles(self) -> Literal["step", "network"] | None:
        """What the unit OWN is, if the format has one: the fused model (`step`), or the model's first network."""
        return None

    def own_units(self, components: Sequence[str], cameras: Sequence[Camera]) -> dict[str, Own]:
        """The units that are compiled for this export alone, by name. Override it to compile more than OWN."""
        return {OWN: Own(kind)} if (kind := self.compiles()) else {}

    def units(self, components: Sequence[str], warps: Sequence[str]) -> Sequence[str]:
        """The names of the units that the files share with the model's release."""
        return ()

    def check(self, subject: Subject) -> None:
        """Raises a KilnError for a model that does not fit."""

    def listing_problems(self, model: str, listing: Mapping[str, Any]) -> list[str]:
        """What the fork's catalog would reject in a model's id and in its `catalog` keys."""
        return []

    def review(self, subject: Subject, listing_problems: Sequence[str], is_edited: bool) -> list[str]:
        """Returns warnings about a model that passed `check`, or refuses it. `is_edited` says if tinygrad has edits."""
        return []

    def signature(self, subject: Subject) -> Signature | None:
        """The arguments and results of its own fused model or network. Leave out a warp that the former includes."""
        return None

    def warp_signature(self, subject: Subject, camera: Camera) -> Signature | None:
        """The arguments and results of its own warp."""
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
class Padding:
    """Stands for zeros whose count depends on the tinygrad, for a fork that notices a new file only by its size."""

    def under(self, tinygrad: str) -> bytes:
        """Takes the tinygrad's fingerprint."""
        return bytes(int(tinygrad[:3], 16))


@dataclass(frozen=True)
class Pickle:
    content: Jit | dict[Any, Any]  # a Jit, Selftest or Padding may be a value of it, and a Jit of a dict in it
    container: Container | Literal["sptg"] = "plain"
    retargetable: bool = False  # whether the fork compiles the JITs' programs for its processor as it loads them

    def entries(self) -> dict[Any, Any]:
        """A bare JIT is under the key None."""
        return self.content if isinstance(self.content, dict) else {None: self.content}


class PickleExport(Export, ABC):
    """A format that only describes its pickles. modelkiln then writes and validates them."""

    required_facts: ClassVar[tuple[str, ...]] = ()  # keys about the model that each of its files must have

    @abstractmethod
    def files(self, subject: Subject) -> dict[str, Pickle]: ...

    def consumer(self, content: Any) -> Signature | None:
        """How the fork will call the model. Work it out as the fork does, from the loaded file alone."""
        return None


class CustomExport(Export, ABC):
    """A format whose files are not pickles, so that it writes and validates them itself."""

    drives: ClassVar[bool] = False  # whether `validate` wants the model's drive

    @abstractmethod
    def write(self, context: ExportContext, subject: Subject, folder: Path) -> None: ...

    @abstractmethod
    def validate(self, context: ExportContext, subject: Subject, folder: Path) -> Checks:
        """Runs in a new process, and raises a KilnError where a check fails."""


def need_cameras(subject: Subject) -> None:
    if not subject.cameras:
        raise KilnError("it holds a warp for each camera, and the model has no `cameras`")


def names() -> list[str]:
    """The names of our own formats."""
    return list(format_modules())


def class_of(name: str) -> type[Export]:
    found: type[Export] = importlib.import_module(format_modules()[name]).FORMAT
    return found


def export_of(params: OfFormat) -> Export:
    kind: type[Export] = plugins.load(params.foreign) if params.foreign else class_of(params.format)
    return kind(**params.options).variant(params.components)
