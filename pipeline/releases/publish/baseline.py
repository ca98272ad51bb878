"""Holds each release against the build that is published, and keeps what the next publish will need for that."""

import hashlib
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.manifest import MEASUREMENTS, NAME, Blob
from pipeline.releases.diff import compare
from pipeline.releases.publish.journal import baselines_folder
from pipeline.releases.publish.objections import Objection, raise_objection
from pipeline.releases.publish.published import Published
from pipeline.releases.reader import ReleaseReader, weights_of
from stages.forks.catalog_format import Artifact, Build
from stages.forks.publication import ListedRelease, Publication, Upload


def check(published: Published, publication: Publication, allowed: Collection[str]) -> None:
    # A fork may start a new catalog at a bump, which is just when outputs move.
    others = [*publication.recent, *published.format.paths(publication.site)] if published.format.export else []
    unknown = []
    for path, catalog in publication.catalogs.items():
        if not catalog.written:
            continue
        before = {each.label: each for source in reversed([path, *others]) for each in published.artifacts(source)}
        for (label, sha256), release in catalog.written.items():
            if not (old := before.get(label)):
                continue
            if old.sha256 == sha256 and (not old.build or release.manifest.toolchain.tinygrad in old.build.tinygrads):
                continue
            if old.build and old.build.weights not in (None, weights_of(release.manifest)):
                continue
            if (objections := _objections(published, old, release, publication.notes)) is None:
                unknown.append(label)
            for objection in objections or ():
                raise_objection(publication, label, objection, allowed)
    if unknown:
        publication.notes.append(
            f"no measurements were published with {', '.join(dict.fromkeys(unknown))}, so it cannot be known whether "
            "the outputs moved or the frames became slower"
        )


def _objections(
    published: Published, old: Artifact, release: ListedRelease, notes: list[str]
) -> list[Objection] | None:
    """Returns None if there is nothing to compare with. A doubt that is no objection goes into `notes`."""
    if not old.build:
        return None
    files = {name: published.destination.read(f"{old.build.baseline}/{name}") for name in (NAME, MEASUREMENTS)}
    if files[NAME] is None:
        return None
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as scratch:
        for name, content in files.items():
            if content is not None:
                Path(scratch, name).write_bytes(content)
        try:
            earlier = ReleaseReader.read(Path(scratch))
        except KilnError:
            place = f"{published.destination.shown}/{old.build.baseline}"
            return [Objection("moved", f"it cannot be compared with {place}, which is damaged: mend that")]
    if weights_of(earlier.manifest) != weights_of(release.manifest):
        return []
    comparison = compare(earlier, ReleaseReader.read(release.folder))
    notes += [f"{release.manifest.model}: {doubt}" for doubt in comparison.doubts[:1]]
    moved = (
        f"it has the published weights, and other outputs ({each}): find out why" for each in comparison.problems[:1]
    )
    slower = (f"it has the published weights, and {each}: find out why" for each in comparison.slower[:1])
    return [*(Objection("moved", text) for text in moved), *(Objection("slower", text) for text in slower)]


def _folder(published: Published, path: str, sha256: str) -> str:
    """Each catalog has its own, so none removes what another still needs."""
    return baselines_folder(published.destination) + hashlib.sha256(f"{path} {sha256}".encode()).hexdigest()[:16]


def unneeded(published: Published, publication: Publication) -> Iterator[str]:
    """The files of the baselines whose builds neither a changed catalog nor its rollback lists."""
    for path, catalog in publication.catalogs.items():
        if catalog.has_changed:
            listed = {each.sha256 for each in (*published.format.artifacts(catalog), *published.artifacts(path))}
            for sha256 in published.builds.of(path).keys() - listed:
                yield from (f"{_folder(published, path, sha256)}/{name}" for name in (NAME, MEASUREMENTS))


def records(published: Published, publication: Publication) -> Iterator[Upload]:
    """The records that change: each new build's baseline, and the builds of each catalog as it is and as it was."""
    format = published.format
    for path, catalog in publication.catalogs.items():
        known = published.builds.of(path)
        builds, artifacts = dict(known), format.artifacts(catalog)
        sizes = {artifact.sha256: artifact.files[0].size for artifact in artifacts if not artifact.build}
        for (label, sha256), release in catalog.written.items():
            tinygrad, earlier = (
                release.manifest.toolchain.tinygrad,
                builds[sha256].tinygrads if sha256 in builds else (),
            )
            folder = _folder(published, path, sha256)
            if sha256 not in sizes or (tinygrad in earlier and published.destination.existing([f"{folder}/{NAME}"])):
                continue
            tinygrads = tuple(dict.fromkeys((*earlier, tinygrad)))
            builds[sha256] = Build(label, sizes[sha256], tinygrads, weights_of(release.manifest), folder)
            for name in (NAME, MEASUREMENTS):
                if (file := release.folder / name).exists():
                    yield Upload(f"{folder}/{name}", Blob.of(file), file)
        if builds != known:
            # The last publish's own earlier builds go only when a change of the catalog ends its rollback.
            listed = {artifact.sha256 for artifact in (*artifacts, *published.artifacts(path))}
            # A car that compares only sizes may have been parked through any number of publishes.
            keeps_all = not catalog.has_changed or any(artifact.noticed_by == "size" for artifact in artifacts)
            yield published.builds.upload(path, {key: builds[key] for key in builds if key in listed or keeps_all})
