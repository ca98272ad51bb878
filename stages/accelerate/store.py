"""What compiles keep for later compiles: sealed files in the cache folder, each named by its key."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
from pathlib import Path

import tinygrad

from modelkiln_runtime.files import read_sealed, write_sealed
from modelkiln_runtime.format import records
from modelkiln_runtime.format.toolchain import fingerprint, tinygrad_files
from stages.process import sources
from stages.process.channel import channel
from stages.protocol.code import STARTUP, Code, reachable_code, source_files
from stages.protocol.messages import Context

_SHARED = ("kernels", "templates")  # the kinds that travel through a remote cache
_SETUP = (*STARTUP, "stages.toolchain.device")  # they set tinygrad up and patch it, so they shape all that is kept
shaping_repairs: list[str] = []  # those installed in this process, since they change kernels that have equal trees


class Store:
    """`shaped_by` names the modules whose code can change what is kept, besides that which sets tinygrad up."""

    def __init__(self, context: Context, kind: str, *shaped_by: str) -> None:
        self._cache, self._kind, tools = context.cache, kind, context.tools
        self._tinygrad = tools.tinygrad
        code = _code(context.cache, (*_SETUP, *shaped_by), tools.cross)
        tools = dataclasses.replace(tools, libraries=code.libraries(tools.libraries, on_device=True))
        self._origin = code.fingerprint, json.dumps(dataclasses.asdict(tools), sort_keys=True)

    def key(self, *parts: object) -> str:
        """Hashes that code, the toolchain and the `repr` of `parts`, which must therefore leave nothing out."""
        return _sha256(self._origin, shaping_repairs, parts)

    def has(self, key: str) -> bool:
        """Looks only on this machine, and asks no remote cache."""
        return (self._cache / self._kind / key).exists()

    def get(self, key: str) -> bytes | None:
        self._share(key)
        return _read(self._cache, f"{self._kind}/{key}")

    def put(self, key: str, body: bytes) -> None:
        """Stores nothing if tinygrad's files have changed since the key was made."""
        if _tinygrad_on_disk() == self._tinygrad and _write(self._cache, f"{self._kind}/{key}", body):
            self._share(key)

    def _share(self, key: str) -> None:
        if self._kind in _SHARED:
            channel.want(f"{self._kind}/{key}")


def _sha256(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _read(cache: Path, name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        os.utime(cache / name)  # eviction goes by this time
    return read_sealed(cache / name, name)


def _write(cache: Path, name: str, body: bytes) -> bool:
    """Writes nothing once the running code has been edited. A cache that cannot be written to only costs time."""
    with contextlib.suppress(OSError):
        if not sources.edited():
            write_sealed(cache / name, name, body)
            return True
    return False


@functools.cache
def _tinygrad_on_disk() -> str:
    return fingerprint(tinygrad_files(os.path.dirname(tinygrad.__file__)))


_SOURCE_FILES = source_files()  # at import, so that a fork server hashes them once for all its stages


@functools.cache
def _code(cache: Path, modules: tuple[str, ...], cross: bool) -> Code:
    """The answer is cached too, so that only the first stage after an edit parses anything."""
    name = f"digests/{_sha256(fingerprint(_SOURCE_FILES), modules, cross)}"
    if body := _read(cache, name):
        return records.decode(Code, json.loads(body))
    code = reachable_code(_SOURCE_FILES, modules, cross)
    _write(cache, name, json.dumps(dataclasses.asdict(code)).encode())
    return code
