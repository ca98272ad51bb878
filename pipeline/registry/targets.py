"""Targets: the built-in ones, and the registry's own on top of them."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from modelkiln_runtime.format.toolchain import device_of
from pipeline.registry.document import Document
from pipeline.registry.schema import TargetEntry
from pipeline.registry.sources import resolve_path
from pipeline.text import suggest


def _built_in(settings: str, warp_device: str | None = None) -> TargetEntry:
    return TargetEntry(env=dict(setting.partition("=")[::2] for setting in settings.split()), warp_device=warp_device)


BUILT_IN = {
    "cpu": _built_in("DEV=CPU"),
    "cuda": _built_in("DEV=CUDA"),
    "opencl": _built_in("DEV=CL"),
    "metal": _built_in("DEV=METAL"),
    "qcom": _built_in("DEV=QCOM IMAGE=1 FLOAT16=1 NOLOCALS=1 JIT_BATCH_SIZE=0 OPENPILOT_HACKS=1"),
    "amd-egpu": _built_in("DEV=USB+AMD:LLVM FLOAT16=1 JIT_BATCH_SIZE=0 GMMU=0 TC_OPT=2", warp_device="QCOM"),
}


@dataclass(frozen=True)
class Target:
    name: str
    entry: TargetEntry  # with all that it inherits
    env: dict[str, str]
    tinygrad: Path | None  # the folder that holds the package
    python: str | None

    @property
    def device(self) -> str:
        return device_of(self.env["DEV"])

    @property
    def warp_device(self) -> str:
        return (self.entry.warp_device or self.device).upper()

    @property
    def cross(self) -> bool:
        return bool(self.entry.cross)

    @property
    def gpus(self) -> list[str]:
        """The devices that its steps open, other than the processor."""
        return [] if self.cross else sorted({self.device, self.warp_device.split(":")[0]} - {"CPU"})

    def with_cross(self, cross: bool | None) -> "Target":
        return self if cross is None else replace(self, entry=msgspec.structs.replace(self.entry, cross=cross))


def built_in() -> dict[str, Target]:
    """For want of a registry."""
    return {name: Target(name, entry, _settings(entry), None, None) for name, entry in BUILT_IN.items()}


def resolve(document: Document, entries: dict[str, TargetEntry]) -> dict[str, Target]:
    return {name: _target(document, name, _inherited(document, entries, name, ())) for name in BUILT_IN | entries}


def _inherited(document: Document, entries: dict[str, TargetEntry], name: str, heirs: tuple[str, ...]) -> TargetEntry:
    if name not in entries:
        return BUILT_IN[name]
    entry, where = entries[name], ("targets", name, "extends")
    parent = entry.extends
    if parent is None or (parent == name and name in BUILT_IN):
        base = BUILT_IN.get(name, TargetEntry())
    elif parent in (*heirs, name):
        raise document.error(where, f"the targets extend each other in a circle: {' > '.join((*heirs, name, parent))}")
    elif parent not in entries and parent not in BUILT_IN:
        raise document.error(where, f"there is no target {parent}: {suggest(parent, BUILT_IN | entries)}")
    else:
        base = _inherited(document, entries, parent, (*heirs, name))
    own = {key: value for key, value in msgspec.structs.asdict(entry).items() if value is not None}
    return msgspec.structs.replace(base, **own | {"env": base.env | entry.env})


def _settings(entry: TargetEntry) -> dict[str, str]:
    return {
        key: value if isinstance(value, str) else str(int(value))
        for key, value in entry.env.items()
        if value is not None
    }


def _target(document: Document, name: str, entry: TargetEntry) -> Target:
    env = _settings(entry)
    if not device_of(env.get("DEV", "")):
        raise document.error(("targets", name), f"it has no device: add `extends`, with one of {', '.join(BUILT_IN)}")
    if entry.compiler and not entry.arch:
        raise document.error(("targets", name, "compiler"), "a pinned toolchain needs `arch` too")
    root, python = document.path.parent, entry.python
    if python:
        python = str(resolve_path(root, python)) if "/" in python else shutil.which(python) or python
    return Target(name, entry, env, resolve_path(root, entry.tinygrad) if entry.tinygrad else None, python)
