"""Reads the catalogs that a publish concerns, and has their format bring them up to date."""

import dataclasses
from collections.abc import Sequence

import msgspec

from modelkiln_runtime.errors import KilnError
from pipeline.releases.publish.destination import Destination
from stages.forks.catalog_format import CatalogFormat
from stages.forks.publication import CatalogFile, ListedRelease, Publication


def lay_out(
    format: CatalogFormat,
    releases: Sequence[ListedRelease],
    removing: Sequence[str],
    destination: Destination,
    publication: Publication,
) -> None:
    paths = {*map(format.path_of, releases), *(format.paths_to_remove_from(releases) if removing else ())}
    for path in sorted(paths):
        publication.catalogs.append(catalog := _read(format, destination, path))
        publication.refusals += format.head_problems(catalog)
        publication.removed += catalog.remove(removing)
        if own := [release for release in releases if format.path_of(release) == path]:
            format.update(catalog, own, publication)
    unlisted = [name for name in removing if name not in publication.removed]
    publication.refusals += [f"{name} cannot be removed, for no catalog lists it" for name in unlisted]


def _read(format: CatalogFormat, destination: Destination, path: str) -> CatalogFile:
    shape = msgspec.defstruct("Catalog", [(format.list_key, list[format.entry_type])])  # type: ignore[name-defined]
    id_key = dataclasses.fields(format.entry_type)[0].name
    try:
        catalog = CatalogFile(path, destination.read(path), format.list_key, id_key)
        msgspec.convert(catalog.content, shape)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise KilnError(
            f"{destination.shown}/{path} is not a catalog of this format ({error}): mend it, or move it away"
        ) from None
    return catalog
