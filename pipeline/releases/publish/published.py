"""What a destination has published: its catalogs, and how their artifacts were built."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping

import msgspec

from modelkiln_runtime.errors import KilnError
from pipeline.releases.publish.destinations.destination import Destination
from pipeline.releases.publish.journal import Change, Journal, catalog_backup, state_of
from stages.forks.catalog_format import Artifact, Build, CatalogFormat
from stages.forks.publication import CatalogFile, Upload


def own_folder_of(format_name: str) -> str:
    """The folder of a destination for our records. No car reads it."""
    return f".modelkiln/{format_name}"


class Published:
    """A publish that was killed counts as one that never began, so this gives the catalogs as they were before it."""

    def __init__(self, format: CatalogFormat, destination: Destination) -> None:
        self.format, self.destination = format, destination
        self.journal = Journal.read(destination)
        self.actual = functools.cache(destination.read)  # gives a file as cars see it now
        self.builds = Builds(destination.own_folder, destination.shown, self.actual)
        changes = self.journal.changes
        states = {path: state_of(self.actual(path)) for path in changes}
        # A catalog in any other state has since been edited by hand, and is taken as it is.
        ours = {
            path: each for path, each in changes.items() if states[path] in (each.before, each.after, *each.between)
        }
        self.edited = [path for path in changes if path not in ours]
        self.undone: Mapping[str, Change] = ours if any(states[path] != ours[path].after for path in ours) else {}

    def catalog(self, path: str) -> CatalogFile:
        content = self.actual(path)
        if (change := self.undone.get(path)) and change.before != state_of(content):
            backup = change.before and catalog_backup(self.destination, change.before)
            if state_of(content := self.actual(backup) if backup else None) != change.before:
                raise KilnError(
                    f"{self.destination.shown}/{backup}, the copy of the last {path}, is lost or damaged: put it back, "
                    "or delete journal.json beside it to go on from the catalog as it is"
                )
        return parse_catalog(self.format, path, content, f"{self.destination.shown}/{path}")

    def artifacts(self, path: str) -> list[Artifact]:
        return self.builds.attach(path, self.format.artifacts(self.catalog(path)))


class Builds:
    """Each catalog has a record of its builds. That goes by their files' hashes, so it is never wrong, only short."""

    def __init__(self, own_folder: str, shown: str, read: Callable[[str], bytes | None]) -> None:
        self._folder, self._shown, self._read = f"{own_folder}/builds", shown, read

    def of(self, path: str) -> dict[str, Build]:
        try:
            return msgspec.json.decode(self._read(name := f"{self._folder}/{path}") or "{}", type=dict[str, Build])
        except ValueError as error:
            raise KilnError(f"{self._shown}/{name} is damaged ({error}): mend it, or delete it") from None

    def attach(self, path: str, artifacts: list[Artifact]) -> list[Artifact]:
        builds = self.of(path)
        return [dataclasses.replace(each, build=each.build or builds.get(each.sha256)) for each in artifacts]

    def upload(self, path: str, builds: Mapping[str, Build]) -> Upload:
        text = json.dumps(msgspec.to_builtins(builds), indent=1, sort_keys=True)
        return Upload.of_bytes(f"{self._folder}/{path}", f"{text}\n".encode())


def parse_catalog(format: CatalogFormat, path: str, content: bytes | None, shown: str) -> CatalogFile:
    try:
        catalog = CatalogFile(path, content, format.list_key, dataclasses.fields(format.entry_type)[0].name)
        msgspec.convert(catalog.content, _shape(type(format)), strict=True)
    except (ValueError, RecursionError) as error:
        raise KilnError(f"{shown} is not a catalog of this format ({error}): mend it, or move it away") from None
    return catalog


@functools.cache
def _shape(format: type[CatalogFormat]) -> type:
    return msgspec.defstruct("Catalog", [(format.list_key, list[format.entry_type])])  # type: ignore[name-defined]
