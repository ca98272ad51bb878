"""toolchains.lock: each device's toolchain, kept in git so that any clone can make keys without a connection."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from datetime import date

import msgspec

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import locked, read_sealed, remove, write_durably, write_sealed
from pipeline.plan.paths import REGISTRY_LOCK, Paths
from pipeline.registry.schema import Ssh
from pipeline.target.target import Target
from pipeline.target.toolchain import System

NAME = "toolchains.lock"
FORMAT_VERSION = 1
_AFRESH = "run `modelkiln doctor` with the devices on"


@dataclasses.dataclass(frozen=True)
class _LockEntry:
    device: str  # a hash of the registry's keys that choose the device, which may hold a login or a path
    since: date  # when a connection first found this toolchain
    toolchain: System


@dataclasses.dataclass(frozen=True)
class _LockFile:
    format_version: int
    targets: dict[str, _LockEntry]


class ToolchainLock:
    """One target's entry.

    The file changes only when a toolchain does. So the date of a connection goes into the local cache, as a *sighting*:
    a file that holds what was found, and whose modification time says when.
    """

    def __init__(self, target: Target, ssh: Ssh, cache: str) -> None:
        self._target, self._path = target, target.root / NAME
        self._seal = repr(("device 1", ssh.host, ssh.python, str(target.dev), target.warp_device))
        digest = hashlib.sha256(self._seal.encode()).hexdigest()
        self._device, self._sighting = digest[:16], os.path.join(cache, "devices", digest)

    def load(self) -> System | None:
        """A project that has no entry yet gets one from what this machine has seen of the device."""
        if entry := self._entry():
            return entry.toolchain
        earlier = Paths(self._target.root, self._target.name).device
        if not (seen := self._seen(earlier) or self._seen(self._sighting)):
            return None
        with contextlib.suppress(OSError):  # a read-only project works all the same
            self._write(seen)
            remove(earlier)
        return seen.toolchain

    def save(self, system: System) -> None:
        """Takes what a connection has just found."""
        with contextlib.suppress(OSError):
            write_sealed(self._sighting, self._seal, msgspec.json.encode(system))
        if (entry := self._entry()) and entry.toolchain == system:
            return
        try:
            self._write(_LockEntry(self._device, date.today(), system))
        except OSError as error:
            if entry:  # it would go on vouching for a toolchain that is gone
                raise KilnError(f"cannot update {NAME} ({error.strerror}): make it writable") from None

    def last_seen(self, system: System) -> date | None:
        found = (self._entry(), self._seen(self._sighting))
        return max((each.since for each in found if each and each.toolchain == system), default=None)

    def _seen(self, path: str) -> _LockEntry | None:
        if not (kept := read_sealed(path, self._seal)):
            return None
        day = date.fromtimestamp(os.path.getmtime(path))
        return _LockEntry(self._device, day, msgspec.json.decode(kept, type=System))

    def _entry(self) -> _LockEntry | None:
        entry = self._entries().get(self._target.name)
        return entry if entry and entry.device == self._device else None

    def _entries(self) -> dict[str, _LockEntry]:
        try:
            return _parse(self._path.read_bytes())
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise KilnError(f"cannot read {NAME} ({error.strerror}): restore it from git") from None

    def _write(self, entry: _LockEntry) -> None:
        with locked(self._target.root / REGISTRY_LOCK):  # another target may be writing its own entry
            entries = dict(sorted((self._entries() | {self._target.name: entry}).items()))
            text = json.dumps(msgspec.to_builtins(_LockFile(FORMAT_VERSION, entries)), indent=2)
            write_durably(self._path, f"{text}\n".encode())


def _parse(content: bytes) -> dict[str, _LockEntry]:
    if re.search(rb"^(<{7}|>{7})", content, re.MULTILINE):
        raise KilnError(f"{NAME} has a merge conflict: keep either side, and then {_AFRESH}")
    try:
        document = json.loads(content)
        if isinstance(document, dict) and (version := document.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise KilnError(f"{NAME} has the format {version}, and we read only {FORMAT_VERSION}: update modelkiln")
        entries = msgspec.convert(document, _LockFile).targets
        for name, entry in entries.items():
            libraries, devices = entry.toolchain.libraries, entry.toolchain.devices
            if {"python", "numpy"} - libraries.keys() or (devices and {"arch", "compiler"} - devices.keys()):
                raise ValueError(f"part of the toolchain of {name} is missing")
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise KilnError(f"{NAME} is damaged ({error}): restore it from git, or delete it and {_AFRESH}") from None
    return entries
