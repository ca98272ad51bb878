"""Has a format bring the published catalogs up to date, and gathers every reason not to write them."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

from pipeline.releases.publish import baseline, loadable
from pipeline.releases.publish.published import Published
from stages.forks.publication import ListedRelease, Publication, Site


def begin(published: Published, base_url: str | None) -> Publication:
    destination = published.destination
    # A format alters only what is in `catalogs`, so the others need be parsed only once.
    read = functools.cache(published.catalog)
    site = Site(base_url or destination.base_url, lambda name: bool(destination.existing([name])), read)
    return Publication(site, list(published.journal.changes))


def lay_out(
    published: Published, publication: Publication, removing: Collection[str], allowed: Collection[str]
) -> None:
    format = published.format
    by_path: dict[str, list[ListedRelease]] = {}
    # An eGPU's build comes last, since it may join the entry of the other.
    for release in sorted(publication.releases, key=lambda release: release.is_egpu):
        for path in format.paths_of(release, publication):
            by_path.setdefault(path, []).append(release)
    for path in sorted({*by_path, *(format.paths_to_remove_from(publication.site) if removing else ())}):
        catalog = publication.catalogs[path] = published.catalog(path)
        publication.refusals += format.head_problems(catalog)
        publication.removed += (removed := format.remove(catalog, removing))
        if path in by_path:
            format.update(catalog, by_path[path], publication)
        elif not removed:
            del publication.catalogs[path]
    format.finish(publication)
    unlisted = [name for name in removing if name not in publication.removed]
    publication.refusals += [f"{name} cannot be removed, for no catalog lists it" for name in unlisted]
    loadable.check(published, publication)
    baseline.check(published, publication, allowed)


def name_strangers(published: Published, publication: Publication, listings: Mapping[str, Mapping[str, Any]]) -> None:
    """Names the entries that stay although the registry, whose models have these `listings`, has no such model."""
    known = {published.format.id_of(model, listing).lower() for model, listing in listings.items()}
    for path in dict.fromkeys([*publication.catalogs, *published.format.paths(publication.site)]):
        if strangers := [name for name in publication.current(path).ids if name.lower() not in known]:
            publication.notes.append(
                f"{path} still lists {', '.join(strangers)}, which the registry does not build for it: "
                "--remove ID takes an entry out"
            )
