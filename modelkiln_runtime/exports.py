"""Takes the JITs out of a release's exports, so that their selftests can be run again."""

from . import containers, fitness
from .errors import ReleaseError
from .release import Release
from .unit import Unit


def load_export(release: Release, name: str) -> dict[str, Unit]:
    """Unpickles, so only for a release whose files have been checked. A file is loaded once, whatever it holds."""
    toolchain, entries = release.manifest.toolchain, release.manifest.exports[name].units
    units = {}
    for file, container in {entry.file: entry.container for entry in entries.values()}.items():
        try:
            content = containers.load(release.read(file), container, toolchain.device)
            jits = {repr(key): jit for key, jit in content.items()} if isinstance(content, dict) else {}
            for unit, entry in entries.items():
                if entry.file == file:
                    units[unit] = Unit(jits[entry.key] if entry.key else content, entry.signature, toolchain)
        except Exception as error:  # another tinygrad's pickle fails in any way
            raise ReleaseError(
                f"{file} does not load under this tinygrad ({fitness.first_line(error)}): rebuild it with this one"
            ) from error
    return units
