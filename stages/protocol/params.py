"""What a stage is given. Each stage has a dataclass of parameters, some of which are the files that it reads or writes.

The plan fills one in, and the stage's `run` receives it. In between, the pipeline sees only what `flatten` finds in it.
"""

import dataclasses
import enum
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

from modelkiln_runtime.format import records

T = TypeVar("T")
P = TypeVar("P", bound="Params")

_OUT, _UNKEYED = "out", "unkeyed"
_Fields = tuple[tuple[str, bool, bool], ...]
_PLAIN = (str, int, float, bool, type(None))
Out = Annotated[T, _OUT]  # marks the files that a stage writes; none of them exists when it starts
Unkeyed = Annotated[T, _UNKEYED]  # marks a value that the step's key leaves out


class File:
    """A file or a folder. The plan knows only where it is, and a stage is also told an input's hashes."""

    __slots__ = ("files", "location", "sha256")

    def __init__(self, location: str | os.PathLike[str], sha256: str = "", files: Mapping[str, str] = {}) -> None:
        self.location, self.sha256 = os.fspath(location), sha256
        self.files = files  # a folder has the sha256 of each file here, by its path inside

    @property
    def path(self) -> Path:
        return Path(self.location)


class Record(File, Generic[T]):
    """A JSON file in which one stage leaves a value for later ones."""

    __slots__ = ("kind",)

    def __init__(self, location: str | os.PathLike[str], kind: type[T]) -> None:
        super().__init__(location)
        self.kind = kind

    def read(self) -> T:
        return records.read(self.kind, self.path)

    def write(self, value: T) -> None:
        records.write(self.path, value)


class Uses(enum.Enum):
    """How much of the toolchain a stage uses."""

    NOTHING = enum.auto()
    LIBRARIES = enum.auto()  # numpy, onnx, onnx-ir and onnxruntime
    TINYGRAD = enum.auto()  # the target's Python and tinygrad, but no device
    DEVICE = enum.auto()  # all of the toolchain
    DESCRIPTION = enum.auto()  # it writes the toolchain down, and runs none of it


@dataclass(frozen=True)
class Tuning:
    """A target's entries in the tuning file. Only the entries for the stage's own kernels go into its key."""

    entries: Unkeyed[dict[str, str]]
    kernels: Out[Record[tuple[str, ...]]]


class Params:
    """The base of every stage's parameters. Outputs may depend only on these, the inputs' content and the toolchain.

    A subclass is a frozen dataclass. Its fields hold plain values, files, and tuples, dicts and dataclasses of those.
    """

    cached = True  # False if making the outputs costs no more than restoring them
    is_implied = False  # True where it runs with the steps that need it even under `--single`
    memory = 0.0  # the stage's peak memory, as a multiple of its inputs' size
    typical_s = 1.0  # the expected time, which the progress display uses until the step has been timed
    journal = ""  # the field, if any, that names a file of the user's to which the stage appends lines
    example = ""  # the field, if any, whose files are one of many that would do: a cache entry serves them all

    @property
    def stage(self) -> str:
        """The module of `stages` whose `run` takes these."""
        raise NotImplementedError

    @property
    def uses(self) -> Uses:
        return Uses.NOTHING

    @property
    def holds_footage(self) -> bool:
        """Whether its outputs hold pictures of the user's road or face, which are not pushed unless that is asked."""
        return False

    @property
    def plugins(self) -> tuple[str, ...]:
        """The modules that the stage imports by name, and that its key must cover too."""
        return ()

    @property
    def tuning(self) -> Tuning | None:
        return None

    def shortfalls(self) -> list[str]:
        """Reads from the finished outputs what they had to do without. A build that restores them says so too."""
        return []


class Query(Params, Generic[T]):
    """The parameters of a one-off call, outside any step. Its `run` returns a T."""


@dataclass(slots=True)
class Flat:
    """Parameters sorted into inputs, outputs and values.

    A file is named by its field, as in `units[vision].artifact`.
    """

    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # everything else that is in the key, as JSON data


def flatten(params: Params) -> Flat:
    flat = Flat()
    flat.values = _flatten(params, "", flat.inputs, flat.outputs) or {}
    flat.values["writes"] = sorted(flat.outputs)  # two steps may differ only in which optional files they write
    return flat


def subject_of(name: str) -> str:
    """Shortens a file's name from `flatten` for a message: `units[vision].artifact` becomes `vision`."""
    return name.partition("[")[2].partition("]")[0] or name.partition("/")[0]


def _read_fields(kind: Any) -> _Fields:
    """The name of each field, whether it holds outputs, and whether it is unkeyed."""
    marks = {each.name: getattr(each.type, "__metadata__", ()) for each in dataclasses.fields(kind)}
    return tuple((name, _OUT in own, _UNKEYED in own) for name, own in marks.items())


_fields: Callable[[type], _Fields] = functools.cache(_read_fields)


def _flatten(value: Any, name: str, files: dict[str, str], outputs: dict[str, str]) -> Any:
    """Adds a value's files to the tables, and returns its plain values, or None if it has only files."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, File):
        files[name] = value.location
        return None
    if isinstance(value, tuple | list):
        items = [_flatten(item, f"{name}[{index}]", files, outputs) for index, item in enumerate(value)]
        return None if value and isinstance(value[0], File) else items
    found = {}
    if isinstance(value, dict):
        for key, item in value.items():
            if (plain := _flatten(item, f"{name}[{key}]", files, outputs)) is not None or item is None:
                found[key] = plain
        return found or None
    for key, is_output, is_unkeyed in _fields(type(value)):
        if (item := getattr(value, key)) is not None and not is_unkeyed:
            plain = _flatten(item, f"{name}.{key}" if name else key, outputs if is_output else files, outputs)
            if plain is not None:
                found[key] = plain
    return found or None


def relocated(params: P, locations: Mapping[str, str], digests: Mapping[str, str] = {}) -> P:
    """Returns a copy with other paths. Both tables use the names of `flatten`, and "<name>/…" inside a folder."""

    def moved(file: File, name: str) -> File:
        new = Record(locations[name], file.kind) if isinstance(file, Record) else File(locations[name])
        new.sha256, prefix = digests.get(name, ""), f"{name}/"
        new.files = {
            inner.removeprefix(prefix): sha256 for inner, sha256 in digests.items() if inner.startswith(prefix)
        }
        return new

    found: P = _with_files(params, "", moved)
    return found


def _with_files(value: Any, name: str, change: Callable[[File, str], File]) -> Any:
    if isinstance(value, File):
        return change(value, name)
    if isinstance(value, tuple):
        return tuple(_with_files(item, f"{name}[{index}]", change) for index, item in enumerate(value))
    if isinstance(value, dict):
        return {key: _with_files(item, f"{name}[{key}]", change) for key, item in value.items()}
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    keyed = (key for key, _, is_unkeyed in _fields(type(value)) if not is_unkeyed)
    changed = {key: _with_files(getattr(value, key), f"{name}.{key}" if name else key, change) for key in keyed}
    return dataclasses.replace(value, **changed)
