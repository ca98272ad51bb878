"""The one rule of every format: each car can load each entry that it is shown.

Nothing tells us which tinygrad the cars have, except that the releases that are being published were built for it.
"""

from collections.abc import Iterator, Mapping, Sequence

from pipeline.releases.publish.published import Published
from pipeline.releases.reader import weights_of
from stages.forks.catalog_format import Artifact, Build
from stages.forks.publication import ListedRelease, Publication

_Fresh = tuple[Artifact, ListedRelease]


def check(published: Published, publication: Publication) -> None:
    format = published.format
    for path, catalog in publication.catalogs.items():
        if catalog.written:  # an entry may be removed from a catalog that has other faults
            publication.refusals += [f"{path}: {problem}" for problem in format.problems(catalog)]
    for paths in dict.fromkeys(tuple(format.shown_together(path)) for path in publication.catalogs):
        fresh: list[_Fresh] = []
        old: list[Artifact] = []
        kept: list[Artifact] = []
        for path in paths:
            catalog, before = publication.current(path), published.artifacts(path)
            now = {(each.label, each.sha256): each for each in format.artifacts(catalog)}
            fresh += (own := [(now[key], release) for key, release in catalog.written.items() if key in now])
            old += before
            # An entry's label may change when a namesake comes or goes, and an old entry may have no hash.
            hashes = {sha256 for _, sha256 in now} - {sha256 for _, sha256 in catalog.written}
            kept += [each for each in before if each.sha256 in hashes and (each.sha256 or (each.label, "") in now)]
            publication.refusals += _listed_twice(path, [*catalog.written])
            replaced, builds = {each.label: each for each in before}, published.builds.of(path)
            for artifact, release in own:
                _check_download(publication, artifact, release, replaced.get(artifact.label), builds)
        for audience in dict.fromkeys(artifact.audience for artifact, _ in fresh if not artifact.is_portable):
            _check_tinygrad(
                published,
                publication,
                " with ".join(path for path in paths if publication.current(path).entries),
                [each for each in fresh if each[0].audience == audience],
                [each for each in old if each.audience == audience],
                [each for each in kept if each.audience == audience],
            )


def _listed_twice(path: str, written: Sequence[tuple[str, str]]) -> Iterator[str]:
    labels = [label for label, _ in written]
    for label in dict.fromkeys(label for label in labels if labels.count(label) > 1):
        yield f"{label}: {path} has room for one build of it, and there are several: choose one with target="


def _check_tinygrad(
    published: Published,
    publication: Publication,
    where: str,
    fresh: Sequence[_Fresh],
    old: Sequence[Artifact],
    kept: Sequence[Artifact],
) -> None:
    """All of these artifacts are shown to the same cars."""
    commit_of = published.format.commit_of
    (first, release), *others = fresh
    tinygrad, commit = release.manifest.toolchain.tinygrad, commit_of(release)
    for artifact, other in others:
        if other.manifest.toolchain.tinygrad != tinygrad or (first.is_bound_to_commit and commit_of(other) != commit):
            publication.refusals.append(
                f"a car has one tinygrad, and {where} would list {first.label} and {artifact.label}, which are of two: "
                "build them with the same"
            )
            return
    # What has no record was published beside the others, so it is taken to need their tinygrad.
    is_bump = any(each.build and tinygrad not in each.build.tinygrads for each in old)
    behind, unknown = [], []
    for each in kept:
        is_other_commit = bool(each.commit and commit and each.commit != commit)
        is_other = tinygrad not in each.build.tinygrads if each.build else is_bump or is_other_commit
        if is_other or (is_other_commit and each.is_bound_to_commit):
            behind.append(each.label)
        elif not each.build:
            unknown.append(each.label)
    if behind:
        publication.refusals.append(
            f"{where} would still list files of another tinygrad for {', '.join(behind)}, and no car could load both "
            "those and the new ones: publish them too, or --remove them"
        )
    elif unknown:
        stated = "beyond the commit that it states, " if commit and all(each.commit for each in kept) else ""
        publication.notes.append(
            f"{where} has no fingerprint for {', '.join(unknown)}, so {stated}it cannot be known whether cars with "
            "this tinygrad can load those: publish them too, to be sure"
        )


def _check_download(
    publication: Publication, new: Artifact, release: ListedRelease, old: Artifact | None, builds: Mapping[str, Build]
) -> None:
    """Refuses a new file where cars would go on with an old one, unless that is known to be as good."""
    weights, tinygrad = weights_of(release.manifest), release.manifest.toolchain.tinygrad
    if new.noticed_by == "nothing" and old and old.build and old.build.weights != weights:
        publication.refusals.append(f"{new.label}: cars have it built in, and never download it: give it a new id")
    if new.noticed_by != "size" or (old and new.sha256 == old.sha256):
        return
    # A car may also still have any earlier file, also one that was removed or rolled back.
    size = new.files[0].size
    alike = [old.build] if old and old.files[0].size == size else []
    alike += [
        each for key, each in builds.items() if (each.label, each.size) == (new.label, size) and key != new.sha256
    ]
    why = f"{new.label}: its new file has the size of an earlier one, which is all that cars compare"
    if not all(build and build.weights == weights and tinygrad in build.tinygrads for build in alike):
        publication.refusals.append(f"{why}, so they would not download it: give the model a new id")
    elif alike:
        publication.notes.append(f"{why}, so they keep their build of the same weights")
