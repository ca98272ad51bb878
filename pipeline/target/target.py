"""A target: a device, tinygrad's settings for it, and the tinygrad and Python that build for it."""

import shutil
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec

from modelkiln_runtime.format.devices import Dev, device_name
from modelkiln_runtime.run import host
from pipeline.registry.load import Registry
from pipeline.registry.schema import Ssh, TargetEntry
from pipeline.registry.sources import resolve_path
from pipeline.registry.targets import env_of


@dataclass(frozen=True)
class Target:
    name: str
    entry: TargetEntry  # with all that it inherits
    root: Path = Path()  # the folder from which the entry's paths start
    machine: str = field(default_factory=host.machine)  # the kind of processor on which its stages run

    @classmethod
    def of(cls, registry: Registry, name: str | None = None) -> Self:
        """With no name, the registry's default."""
        name = registry.target_name(name)
        return cls(name, registry.targets[name], registry.root)

    @cached_property
    def env(self) -> dict[str, str]:
        """As the registry gives it. `environment.settings` completes it."""
        return env_of(self.entry)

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
        """The kinds of device that its steps use, the default one first."""
        return list(dict.fromkeys((self.device, device_name(self.warp_device))))

    @property
    def gpus(self) -> list[str]:
        """The devices that its steps open, other than the processor."""
        return [] if self.cross else sorted(set(self.devices) - {"CPU"})

    @property
    def cross(self) -> bool:
        return bool(self.entry.cross)

    @cached_property
    def tinygrad(self) -> Path | None:
        """The folder that holds the package."""
        return resolve_path(self.root, self.entry.tinygrad) if self.entry.tinygrad else None

    @cached_property
    def python(self) -> str | None:
        if not (python := self.entry.python):
            return None
        return str(resolve_path(self.root, python)) if "/" in python else shutil.which(python) or python

    @property
    def ssh(self) -> Ssh | None:
        return Ssh(self.entry.ssh) if isinstance(self.entry.ssh, str) else self.entry.ssh

    def with_cross(self, cross: bool | None) -> Self:
        return self if cross is None else replace(self, entry=msgspec.structs.replace(self.entry, cross=cross))
