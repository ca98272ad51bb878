"""Writes a publication, in an order in which cars have a working catalog after every single write."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import msgspec

from modelkiln_runtime.errors import KilnError
from pipeline.releases.publish import baseline
from pipeline.releases.publish.destinations.destination import Copy, Source, Step
from pipeline.releases.publish.journal import Change, Journal, catalog_backup, file_backup, journal_name, state_of
from pipeline.releases.publish.published import Published
from stages.forks.publication import CatalogFile, Publication, Upload, path_at


@dataclass(frozen=True)
class _Switch:
    """One catalog's way from what cars see now to what they are to see."""

    change: Change
    old: bytes | None
    interim: bytes | None  # what they see while its files are replaced
    new: bytes | None


def send(published: Published, publication: Publication, dry_run: bool) -> None:
    for note in dict.fromkeys(publication.notes):
        print(f"note: {note}", flush=True)
    if refusals := dict.fromkeys(publication.refusals):
        raise KilnError("nothing was published:" + "".join(f"\n  {refusal}" for refusal in refusals))
    if published.undone:
        print("note: the last publish or rollback did not finish, so this one starts from what was there before it")
    held, written = _write(published, publication, dry_run)
    for name in dict.fromkeys(publication.removed):
        print(f"{'would take' if dry_run else 'took'} {name} out of the catalog; its files stay")
    state = "is up to date" if not written else "is unchanged" if dry_run else "is published"
    total = len({upload.name for upload in publication.uploads})
    print(f"{published.destination.shown} {state}; it already had {held} of the {total} files")


def roll_back(published: Published, publication: Publication, dry_run: bool) -> None:
    """It counts the last publish as one that was killed, and then publishes nothing."""
    shown, journal = published.destination.shown, published.journal
    if published.edited:
        raise KilnError(
            f"{shown}/{published.edited[0]} has been changed since the last publish, and a rollback would lose that"
        )
    if not published.undone:
        if not any(change.before and change.before != change.after for change in journal.changes.values()):
            was_killed = published.destination.existing(_garbage(published, journal))
            _write(published, publication, dry_run)  # this only removes what a kill has left
            if was_killed:
                print(f"{shown} was rolled back already")
                return
            raise KilnError(
                f"there is nothing to roll back: {shown} has no record of a catalog that a publish replaced"
            )
        published.undone = journal.changes
        needed = {name for change in journal.changes.values() for name in (*change.dropped, *change.backups.values())}
        if lacking := needed - published.destination.existing(needed):
            raise KilnError(f"nothing was rolled back: the last catalog needs {shown}/{min(lacking)}, which is gone")
    _write(published, publication, dry_run)
    print(f"{shown} {'is unchanged' if dry_run else 'is rolled back'}")


def _write(published: Published, publication: Publication, dry_run: bool) -> tuple[int, bool]:
    """Returns how many of the files were there already, and whether anything changes for cars."""
    destination, undone = published.destination, published.undone
    uploads = {upload.name: upload for upload in publication.uploads}
    records = {upload.name: upload for upload in baseline.records(published, publication)}
    earlier_backups = {name: copy for change in undone.values() for name, copy in change.backups.items()}
    there = destination.existing([*uploads, *records, *earlier_backups.values()])
    new = {name: upload for name, upload in uploads.items() if name not in there}
    differing = {name: upload for name, upload in uploads.items() if name in there and not destination.holds(upload)}
    # A file whose backup was never made was never replaced either.
    restored = {name: Copy(copy) for name, copy in earlier_backups.items() if copy in there and name not in uploads}
    replaced: dict[str, Source] = {**restored, **differing}

    changed = [path for path, catalog in publication.catalogs.items() if catalog.has_changed]
    switches = {path: _switch(published, publication, path, replaced) for path in sorted({*changed, *undone})}
    journal = _journal(published, publication, switches, records) if switches else published.journal
    backups = dict(_backups(published, switches))
    # An interim catalog that was edited by hand still sends cars to backups.
    listed = {name for path in published.edited for name in _addresses(published, publication.current(path))}
    unneeded = _garbage(published, journal) - listed
    garbage = destination.existing(unneeded) | (unneeded & backups.keys())
    catalogs = {path: each.new for path, each in switches.items() if each.interim or each.new != published.actual(path)}
    entry = Upload.of_bytes(journal_name(destination), msgspec.json.format(msgspec.json.encode(journal), indent=1))
    steps: list[Step] = [
        {entry.name: entry} if switches else {},
        {**backups, **records},
        _as_step({path: each.interim for path, each in switches.items() if each.interim}),
        replaced,
        _as_step(catalogs),
        dict.fromkeys(sorted(garbage)),
    ]

    def confirm() -> None:
        changed = [path for path in switches if destination.read(path) != published.actual(path)]
        if changed or Journal.read(destination) != published.journal:
            path = changed[0] if changed else entry.name
            raise KilnError(f"someone else has changed {destination.shown}/{path} meanwhile: publish again")

    if not dry_run:
        if size := sum(upload.blob.size for upload in (new | differing).values()):
            print(f"sending {size:,} bytes", flush=True)
        destination.apply(new, steps, confirm)
    for name, source in {**new, **replaced, **_as_step(catalogs)}.items():
        if isinstance(source, Upload):
            print(f"{'would send' if dry_run else 'sent'} {name}, {source.blob.size:,} bytes")
        else:
            print(f"{'would have ' * dry_run}{'put back' if source else 'removed'} {name}")
    return len(uploads) - len(new) - len(differing), bool(new or replaced or catalogs)


def _switch(published: Published, publication: Publication, path: str, replaced: Collection[str]) -> _Switch:
    format, old = published.format, published.catalog(path)
    content = catalog.encode() if (catalog := publication.current(path)).has_changed else old.published
    new = old.with_bytes(content)
    backups = dict(published.undone[path].backups) if path in published.undone else {}
    staying = {(each.label, each.sha256) for each in format.artifacts(new)}
    for artifact in format.artifacts(old):
        if (artifact.label, artifact.sha256) not in staying and any(name in replaced for name in artifact.addresses):
            names = published.destination.existing(artifact.addresses)
            backups |= {name: file_backup(name, artifact.sha256) for name in sorted(names)}
    unlisted = (
        path_at(each, publication.site.base_url) for each in _addresses(published, old) - _addresses(published, new)
    )
    dropped = sorted(published.destination.existing([name for name in unlisted if name]))
    interim = None
    if any(name in replaced for name in (*backups, *_addresses(published, new))):
        between = format.interim(old, new, replaced, backups)
        interim = between.encode() if between else None
    states = [state_of(published.actual(path)), *([state_of(interim)] if interim else [])]
    change = Change(state_of(old.published), state_of(content), states, backups, dropped)
    return _Switch(change, old.published, interim, content)


def _journal(
    published: Published, publication: Publication, switches: Mapping[str, _Switch], records: Collection[str]
) -> Journal:
    earlier, changes = published.journal, {path: switch.change for path, switch in switches.items()}
    unneeded = {*earlier.obsolete, *_copies(published, earlier.changes.values())} - _copies(published, changes.values())
    unneeded = unneeded.union(baseline.unneeded(published, publication)).difference(records)
    return Journal(changes=changes, obsolete=sorted(published.destination.existing(unneeded)))


def _backups(published: Published, switches: Mapping[str, _Switch]) -> Iterator[tuple[str, Source]]:
    """A backup that exists is left alone, for its file may have been replaced since."""
    there = published.destination.existing(_copies(published, [switch.change for switch in switches.values()]))
    for switch in switches.values():
        yield from ((copy, Copy(name)) for name, copy in switch.change.backups.items() if copy not in there)
        if switch.old is not None and switch.change.before:
            name = catalog_backup(published.destination, switch.change.before)
            if name not in there:
                yield name, Upload.of_bytes(name, switch.old)


def _garbage(published: Published, journal: Journal) -> set[str]:
    """The backups that no rollback can need once the catalogs are in place."""
    idle = [change for change in journal.changes.values() if change.before == change.after]
    needed = [change for change in journal.changes.values() if change not in idle]
    return ({*journal.obsolete} | (set() if needed else _copies(published, idle))) - _copies(published, needed)


def _copies(published: Published, changes: Collection[Change]) -> set[str]:
    catalogs = {catalog_backup(published.destination, change.before) for change in changes if change.before}
    return catalogs | {copy for change in changes for copy in change.backups.values()}


def _addresses(published: Published, catalog: CatalogFile) -> set[str]:
    return {address for artifact in published.format.artifacts(catalog) for address in artifact.addresses}


def _as_step(catalogs: Mapping[str, bytes | None]) -> Step:
    return {path: None if content is None else Upload.of_bytes(path, content) for path, content in catalogs.items()}
