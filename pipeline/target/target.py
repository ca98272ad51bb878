"""A target: a device, tinygrad's settings for it, and the tinygrad and Python that build for it."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Self

import msgspec

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.devices import Dev, device_name
from modelkiln_runtime.format.tinygrad_tree import Tree
from modelkiln_runtime.run import host
from pipeline.registry.load import Registry
from pipeline.registry.schema import Ssh, TargetEntry
from pipeline.registry.sources import resolve_path
from pipeline.registry.targets import env_of

_FIND_TINYGRAD = "import importlib.util; print(importlib.util.find_spec('tinygrad').origin)"


@dataclass(frozen=True)
class Target:
    name: str
    entry: TargetEntry  # includes all that the target inherits
    root: Path = Path()  # the folder from which the entry's paths start
    machine: str = field(default_factory=host.machine)  # the kind of processor on which its stages run

    @classmethod
    def of(cls, registry: Registry, name: str | None = None) -> Self:
        """With no name, this gives the registry's default target."""
        name = registry.target_name(name)
        return cls(name, registry.targets[name], registry.root)

    @cached_property
    def env(self) -> dict[str, str]:
        """The settings that the registry gives. `environment.settings` adds modelkiln's own."""
        return env_of(self.entry)

    def is_on(self, setting: str) -> bool:
        return self.env.get(setting, "0") not in ("", "0")

    @cached_property
    def dev(self) -> Dev:
        return Dev.parse(self.env["DEV"])

    @property
    def device(self) -> str:
        return self.dev.default.name

    @property
    def warp_device(self) -> str:
        return (self.entry.warp_device or self.device).upper()

    @property
    def devices(self) -> list[str]:
        """The kinds of device that its steps compile for, the default one first."""
        has_host_code = self.gpus and (self.dev.lists("CPU") or (self.tree and self.tree.compiles_host_code(self.env)))
        hosts = ["CPU"] if has_host_code else []
        return list(dict.fromkeys((self.device, device_name(self.warp_device), *hosts)))

    @property
    def gpus(self) -> list[str]:
        """The devices that its steps open, other than the processor."""
        return [] if self.cross else sorted({self.device, device_name(self.warp_device)} - {"CPU"})

    @property
    def cross(self) -> bool:
        return bool(self.entry.cross)

    @cached_property
    def tinygrad(self) -> Path | None:
        """The folder that holds the package, if the target names a tinygrad of its own."""
        return resolve_path(self.root, self.entry.tinygrad) if self.entry.tinygrad else None

    @cached_property
    def python(self) -> str | None:
        if not (python := self.entry.python):
            return None
        return str(resolve_path(self.root, python)) if "/" in python else shutil.which(python) or python

    @property
    def tree(self) -> Tree | None:
        """Its tinygrad's source. Where there is none, the first step that needs it says so."""
        return Tree(self.tinygrad / "tinygrad") if self.tinygrad else _installed_tree(self.python)

    @property
    def ssh(self) -> Ssh | None:
        return Ssh(self.entry.ssh) if isinstance(self.entry.ssh, str) else self.entry.ssh

    def with_cross(self, cross: bool | None) -> Self:
        return self if cross is None else replace(self, entry=msgspec.structs.replace(self.entry, cross=cross))


@cache
def _installed_tree(python: str | None) -> Tree | None:
    if not python:
        return Tree.importable()
    with suppress(KilnError):
        if origin := host.first_line_of([python, "-E", "-P", "-c", _FIND_TINYGRAD]):
            return Tree(Path(origin).parent)
    return None
