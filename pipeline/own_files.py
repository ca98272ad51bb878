"""Replaces and removes a folder that modelkiln wrote, and keeps whatever else has been put into it.

`own` always names the files that modelkiln can show to be its own, by their paths in the folder.
It holds `ITSELF` where the path is one such file, and no folder.
"""

import contextlib
import errno
import glob
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Set
from pathlib import Path, PurePosixPath

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import place, remove, sync, sync_tree
from modelkiln_runtime.format import manifest, parts
from pipeline.digests import files_of

ITSELF = ""
_LITTER = ".DS_Store"  # macOS writes this into any folder that its user opens


def in_the_way(path: str | os.PathLike[str], of: str) -> KilnError:
    return KilnError(f"{path} is in the way of {of}, and modelkiln cannot show that it wrote it: move it or delete it")


def names_in(folder: str) -> set[str]:
    return {name[1:] for name, _ in files_of("", folder)} if os.path.isdir(folder) else set()


def of_release(folder: str, **stated: str) -> set[str]:
    """Returns the files that the folder's manifest lists, provided that it has the `stated` values.

    The manifest need not be valid otherwise.
    """
    try:
        with open(f"{folder}/{manifest.NAME}", "rb") as file:
            record = json.loads(file.read(manifest.MAX_BYTES))
        if "format_version" not in record or any(record[key] != value for key, value in stated.items()):
            return set()
        pieces = ([*(entry.get("parts") or [name]), *entry.get("index", ())] for name, entry in record["files"].items())
        return {manifest.NAME, manifest.MEASUREMENTS, *(name for names in pieces for name in map(str, names))}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return set()


def _subject(release: str) -> dict[str, str]:
    with contextlib.suppress(FileNotFoundError), open(f"{release}/{manifest.NAME}", "rb") as file:
        return {key: value for key, value in json.load(file).items() if key in ("model", "target")}
    return {}


def _folders_of(names: Iterable[str]) -> set[str]:
    return {str(folder) for name in names for folder in PurePosixPath(name).parents}


def _sorted_out(folder: str, own: Collection[str]) -> Iterator[tuple[str, bool]]:
    """Yields each entry and whether we wrote it. Only our own folders are entered, and each follows its content."""
    above = _folders_of(own)

    def walk(prefix: str) -> Iterator[tuple[str, bool]]:
        for entry in sorted(os.scandir(f"{folder}/{prefix}"), key=lambda entry: entry.name):
            name = prefix + entry.name
            if is_ours := name in above and entry.is_dir(follow_symlinks=False):
                yield from walk(f"{name}/")
            yield name, is_ours or ((name in own or entry.name == _LITTER) and entry.is_file(follow_symlinks=False))

    return walk("") if os.path.isdir(folder) else iter(())


def others_in(folder: str, own: Collection[str]) -> list[str]:
    return [name for name, is_ours in _sorted_out(folder, own) if not is_ours]


def _is_anothers(path: str, own: Collection[str]) -> bool:
    return os.path.islink(path) or (os.path.exists(path) and not os.path.isdir(path) and ITSELF not in own)


def others_at(path: str, own: Collection[str]) -> list[str]:
    """The paths that `remove_own` would leave."""
    if _is_anothers(path, own):
        return [path]
    found = (f"{path}/{name}" for name in others_in(path, own))
    return [each for each in found if os.path.islink(each) or not os.path.isdir(each) or names_in(each)]


def remove_own(path: str, own: Collection[str]) -> None:
    """Removes a file, or our files in a folder. A link is left alone, because its destination may be being served."""
    if _is_anothers(path, own):
        return
    ours = [name for name, is_ours in _sorted_out(path, own) if is_ours]
    # The manifest goes last, so that an interrupted removal can be resumed.
    for name in sorted(ours, key=lambda name: name == manifest.NAME):
        with contextlib.suppress(OSError):  # a folder that holds other files stays
            (os.rmdir if os.path.isdir(f"{path}/{name}") else os.unlink)(f"{path}/{name}")
    if not os.path.isdir(path) or not names_in(path):
        remove(path)


def to_keep(new: str, path: str, own: Set[str]) -> list[str]:
    """Returns the user's files that must survive when `new` replaces the folder `path`.

    A file that would clash with the new ones is refused.
    """
    if os.path.exists(path) and not os.path.isdir(path):
        raise in_the_way(path, "a folder of that name")
    if Path(new).resolve().is_relative_to(os.path.realpath(path)):
        raise KilnError(f"{path} leads to a folder that holds the project: link it to a folder of its own")
    if os.path.islink(path) and of_release(path) and not of_release(path, **_subject(new)):
        raise KilnError(f"{path} leads to the release of another model or target: link it to a folder of its own")
    names = names_in(new)
    kept, taken = others_in(path, own | names), names | _folders_of(names)
    for name in kept:
        if shadowed := name if name in taken else parts.shadowed_by(name, names):
            raise in_the_way(f"{path}/{name}", f"the new {shadowed}")
    return kept


def swap_in(new: str, path: str, kept: Collection[str]) -> None:
    """Replaces the folder `path` with `new`, whole or not at all, even if the power fails.

    If `path` is a link, its destination is replaced.
    """
    real = os.path.realpath(path)
    os.makedirs(parent := os.path.dirname(real), exist_ok=True)
    prefix = f".swap-{os.path.basename(real)}."
    for left in Path(parent).glob(glob.escape(prefix) + "?" * 8):  # a killed build may have left these
        if os.listdir(left) == ["new"]:  # otherwise it holds the only copy of the old folder
            remove(str(left))
    if os.path.ismount(real):
        raise KilnError(f"{path} is a mount point, which cannot be replaced whole: mount the folder above it instead")
    # The user's files must never lie in our scratch folder.
    if not kept and real == path:
        sync_tree(new)
    if kept or real != path or not _renamed(new, real):
        with tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as beside:
            new = shutil.move(new, f"{beside}/new")
            for name in kept:
                _carry(f"{real}/{name}", f"{new}/{name}")
            if os.path.exists(real):
                shutil.copymode(real, new)
            sync_tree(new)
            place(new, real)
    sync(parent)


def move_in(new: str, path: str) -> None:
    """Replaces a file or folder in which nothing is the user's, even if a mount or a link puts it on another disk."""
    if not _renamed(new, path):
        with tempfile.TemporaryDirectory(prefix=".swap-", dir=os.path.dirname(path)) as beside:
            place(shutil.move(new, f"{beside}/new"), path)


def _renamed(new: str, path: str) -> bool:
    """Only trying can tell whether two folders are on one mount."""
    try:
        place(new, path)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return False
    return True


def _carry(old: str, new: str) -> None:
    os.makedirs(os.path.dirname(new), exist_ok=True)
    if os.path.isdir(old) and not os.path.islink(old):
        shutil.copytree(old, new, symlinks=True, copy_function=_carry)
        return
    try:
        os.link(old, new, follow_symlinks=False)
    except OSError:  # the disk has no hard links, or the file is another user's
        shutil.copy2(old, new, follow_symlinks=False)
