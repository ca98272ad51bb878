"""Takes the JITs out of a release's files, whether a file is a bare one or a fork's bundle of several."""

from typing import Any

from .. import optional
from ..errors import ReleaseError, WrongValues, first_line
from ..format import containers
from ..format.manifest import BundledUnit
from ..format.release import Release
from .older_trees import first_copy
from .unit import Unit


def keyed(content: Any) -> dict[str, Any]:
    """The values of a dict and of the dicts in it, each by what a manifest calls its key."""
    found = {}
    for key, value in content.items() if isinstance(content, dict) else ():
        found[repr(key)] = value
        found |= {f"{key!r}: {inner}": item for inner, item in keyed(value).items()}
    return found


def units_in(release: Release, file: str, reads_back: bool = False) -> dict[str, Unit]:
    """Unpickles, so only for a release whose files have been checked."""
    toolchain = release.manifest.toolchain
    entries = {name: entry for name, entry in release.manifest.every_unit().items() if entry.file == file}
    try:
        container = next(iter(entries.values())).container
        content = containers.load(release.read(file), container, toolchain.device, reads_back=reads_back)
        by_key = keyed(content)
        jits = {
            name: by_key[entry.key] if isinstance(entry, BundledUnit) and entry.key else content
            for name, entry in entries.items()
        }
        for name, entry in entries.items():
            if isinstance(entry, BundledUnit) and entry.retargetable:
                _retarget(jits[name])
    except WrongValues as error:
        raise ReleaseError(f"{file} fails on this device: {error}") from None
    except Exception as error:  # another tinygrad's pickle fails in any way
        raise ReleaseError(
            f"{file} does not load under this tinygrad ({first_line(error)}): rebuild it with this one"
        ) from error
    digest = release.manifest.files[file].sha256
    jits = {name: first_copy(jit, f"{digest} {getattr(entries[name], 'key', '')}") for name, jit in jits.items()}
    return {name: Unit(jit, entries[name].signature, toolchain) for name, jit in jits.items()}


def _retarget(jit: Any) -> None:
    with optional.required_for("a retargetable file"):
        from ..fast import compiling

        compiling.retarget(jit)
