"""Sends a publication: the files first, and a catalog only once all of them have been read back."""

from modelkiln_runtime.errors import KilnError
from pipeline.releases.publish.destination import Destination
from stages.forks.publication import Publication, Upload


def send(publication: Publication, destination: Destination, dry_run: bool) -> None:
    if publication.refusals:
        raise KilnError("nothing was published:" + "".join(f"\n  {refusal}" for refusal in publication.refusals))
    for note in publication.notes:
        print(f"note: {note}", flush=True)

    def put(upload: Upload) -> None:
        if not dry_run:
            destination.send(upload)
        print(f"{'would send' if dry_run else 'sent'} {upload.name}, {upload.blob.size:,} bytes", flush=True)

    held = [(upload, destination.holds(upload)) for upload in publication.uploads]
    # New files come first: they do no harm to the old catalog.
    wanted = [upload for state in (None, False) for upload, found in held if found is state]
    changed = [catalog for catalog in publication.catalogs if catalog.has_changed]
    replaced = [*(upload.name for upload, found in held if found is False), *(catalog.name for catalog in changed)]
    if link := next(filter(destination.is_link, replaced), None):  # the file that it points to would stay old
        raise KilnError(f"nothing was published: {destination.shown}/{link} is a link: put the file itself there")
    for upload in wanted:
        put(upload)
    for catalog in changed:
        if destination.read(catalog.name) != catalog.published:
            raise KilnError(f"someone else has changed {destination.shown}/{catalog.name} meanwhile: publish again")
        put(Upload.of_bytes(catalog.name, catalog.encode()))
    for name in publication.removed:
        print(f"{'would take' if dry_run else 'took'} {name} out of the catalog; its files stay")
    state = "is up to date" if not wanted and not changed else "is unchanged" if dry_run else "is published"
    print(f"{destination.shown} {state}; it already had {len(held) - len(wanted)} of the {len(held)} files")
