"""What `convert` and `models` share: one model is built from a registry in memory, and its files go into a folder."""

import contextlib
import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from modelkiln_runtime.errors import KilnError, full_disk
from modelkiln_runtime.files import copy, locked, remove, sync, sync_tree
from modelkiln_runtime.format import export_manifest, manifest, parts, records
from modelkiln_runtime.format.manifest import TWIN, Blob, Manifest, unchecked_controls
from modelkiln_runtime.format.toolchain import Toolchain
from pipeline import own_files
from pipeline.cache_folder import default_folder
from pipeline.commands.parser import CommandArgument, Options
from pipeline.dead_outputs import StagedFiles
from pipeline.project import Project
from pipeline.registry import load
from pipeline.registry.document import Document
from pipeline.registry.targets import BUILT_IN, is_for_egpu
from pipeline.tasks.run import run_steps
from pipeline.text import suggest
from stages.protocol.params import Uses
from stages.protocol.release import AssembleRelease, SplitRule

_Listings = dict[
    str, dict[str, str]
]  # our manifests in a folder, each with the sha256 of each whole file that it lists
_VENDORED = Path("tinygrad_repo")
TINYGRAD = CommandArgument(
    "--tinygrad", type=Path, metavar="FOLDER", help="default: ./tinygrad_repo if it exists, else the installed one"
)


ALLOW = CommandArgument("--allow", choices=["unchecked"], help="deliver a model whose controls could not be checked")


def prose(options: Options) -> contextlib.AbstractContextManager[Any]:
    """Sends messages for people to stderr when JSON progress is asked for, since that needs stdout to itself."""
    return contextlib.redirect_stdout(sys.stderr if options.variables.progress == "json" else sys.stdout)


def target_keys(name: str, folder: Path | None, **keys: Any) -> dict[str, Any]:
    """Returns the part of a registry that chooses a built-in target, and gives it a tinygrad and any other keys."""
    if name not in BUILT_IN:
        raise KilnError(f"there is no target {name!r}: {suggest(name, BUILT_IN)}")
    folder = folder or (_VENDORED if _VENDORED.exists() else None)
    tinygrad = os.path.abspath(folder) if folder else None
    print(f"target: {name}\ntinygrad: {tinygrad or 'the installed one'}")
    return {"target": name, "targets": {name: {"tinygrad": tinygrad, **keys}}}


def takes_big_files(target: str | None) -> bool:
    return target in BUILT_IN and is_for_egpu(BUILT_IN[target])


def build(options: Options, document: dict[str, Any], task: str, hand_over: Callable[[Project], None]) -> int:
    """Builds one task and validates the model's twin, as a release would. It then calls `hand_over` with the result.

    The build folder is removed after a success, because a device is short of space. After a failure it stays, for its
    logs.
    """
    (model,) = document["models"]
    root = default_folder() / "models" / f"{model}.steps"
    text = json.dumps({"version": 1, **document}, ensure_ascii=False).encode()
    try:
        registry = load.resolve(Document(root / load.NAME, text))
    except KilnError as error:  # the user wrote no registry, so the message must name no line of one
        raise KilnError(str(error).removeprefix(f"{load.NAME}:1: ").removeprefix(f"models.{model}.")) from None
    options.output_dir.mkdir(parents=True, exist_ok=True)  # a bad folder should fail before the build, not after it
    with locked(f"{root}.lock"):
        with Project(registry, options.variables) as project:
            if status := run_steps(project, [task, f"validate:{model}:{TWIN}"], {"always": options.force}):
                return status
            with prose(options):
                hand_over(project)
            built = Path(project.paths.folder)
            holds_input = StagedFiles(project).is_within(str(built))
        if not holds_input and not options.output_dir.resolve().is_relative_to(built.resolve()):
            remove(str(built))
            for folder in (built.parent, root):
                with contextlib.suppress(OSError):
                    folder.rmdir()
    return 0


def export_record(project: Project, model: str, export: str) -> Manifest:
    """Returns the manifest of a release with only this export, but for its files."""
    params = cast(AssembleRelease, project.plan.steps[f"release:{model}"].params)
    described = project.toolchains[Uses.DESCRIPTION]
    sources = {
        component: {
            path.relative_to(each.path).as_posix(): Blob.of(path) for path in each.path.rglob("*") if path.is_file()
        }
        for component, each in params.sources.items()
    }
    record = params.manifest(records.decode(Toolchain, described), described["tinygrad_commit"], sources)
    return replace(record, exports={export: params.export_entry(export)})


def refuse_unchecked(options: Options, record: Manifest) -> None:
    if controls := ", ".join(unchecked_controls(record)):
        text = f"validation could not check {controls}, which steer or brake"
        if not options.allow:
            raise KilnError(f"{text}, so nothing was written: see the notes above, or give --allow unchecked")
        print(f"note: {text}")


def deliver(files: Mapping[str, Path], folder: Path, rule: SplitRule | None, last: Mapping[str, Path] = {}) -> None:
    """Copies files into the folder, touching nothing there until all are written. `last` comes last, and is not cut.

    Chunks stand in for their file. Parts lie beside it, since they are only for its upload.
    """
    with _naming_a_full_disk(folder), tempfile.TemporaryDirectory(dir=folder, prefix=".new-") as temporary:
        new: list[str] = []
        for name, source in {**files, **last}.items():
            scheme = rule.scheme if rule and name in files and rule.cuts(name, source.stat().st_size) else None
            if scheme != "chunks":
                Path(temporary, name).parent.mkdir(exist_ok=True)
                copy(source, Path(temporary, name))
                new.append(name)
            if rule and scheme:
                new += [part.name for part in parts.split(source, Path(temporary), name, scheme, rule.part)]
                new.append(parts.index_name(name, scheme))
        sync_tree(temporary)
        listings = _listings(folder)
        outdated, replaced = _outdated(folder, new, listings), _replaced_manifests(new, listings)
        for old in _dropped(folder, new, listings, replaced):
            old.unlink()
            print(f"removed {old}")
            if old.parent != folder:
                with contextlib.suppress(OSError):  # it holds other files
                    old.parent.rmdir()
        for old in outdated:  # an index is removed first and written last, so it never lists a mix
            old.unlink()
        for name in sorted(replaced.difference(new)):
            (folder / name).unlink()
            print(f"removed {folder / name}")
        for name in new:
            (folder / name).parent.mkdir(exist_ok=True)
            Path(temporary, name).replace(folder / name)
            print(f"wrote {folder / name}")
        for each in {(folder / name).parent for name in new}:
            sync(each)


@contextlib.contextmanager
def _naming_a_full_disk(folder: Path) -> Iterator[None]:
    """The system's own error would name the file that was being read."""
    try:
        yield
    except (OSError, KilnError) as error:
        if full := full_disk(error) or full_disk(error.__cause__ or error):
            raise KilnError(f"{folder}: {full}") from None
        raise


def _outdated(folder: Path, new: list[str], listings: _Listings) -> list[Path]:
    """Returns our earlier versions of the new files. Any other file that a loader would take for one is refused."""
    old: list[Path] = []
    listed = {sha256 for files in listings.values() for sha256 in files.values()}
    for name in dict.fromkeys(parts.whole_of(name) or name for name in new):
        old += _pieces(whole := folder / name, listed)
        if name not in new and whole.is_file():
            if _joined_sha256([whole]) in listed:
                old.append(whole)
            else:
                print(f"kept {whole}, which the new chunks stand in for")
    # Other programs use these names too, so only a manifest of ours shows that such a file may be replaced.
    unproven = {manifest.NAME, manifest.MEASUREMENTS} - own_files.of_release(str(folder))
    for name in new:
        if (path := folder / name).is_symlink() or path.is_dir() or (name in unproven and path.exists()):
            raise own_files.in_the_way(path, "a file of that name")
    beside = (path for parent in {(folder / name).parent for name in new} for path in parent.glob("*"))
    for name in sorted({path.relative_to(folder).as_posix() for path in beside} - set(new)):
        if parts.whole_of(name) and folder / name not in old and (shadowed := parts.shadowed_by(name, new)):
            raise own_files.in_the_way(folder / name, f"the new {shadowed}")
    return list(dict.fromkeys(old))


def _wholes(names: list[str]) -> set[str]:
    return {parts.whole_of(name) or name for name in names}


def _replaced_manifests(new: list[str], listings: _Listings) -> set[str]:
    """Names the manifests that are overwritten, and those of other ids or formats whose model is.

    Two models may share the name of a warp, so a warp counts only in an export that holds nothing else.
    """
    replaced, wholes = set(), _wholes(new)
    for name, files in listings.items():
        shipped = [file for file in files if not file.endswith(".npz")]
        model = [file for file in shipped if "warp_" not in file] or shipped
        if name in new or (name != manifest.NAME and wholes.intersection(model)):
            replaced.add(name)
    return replaced


def _dropped(folder: Path, new: list[str], listings: _Listings, replaced: set[str]) -> list[Path]:
    """Returns the files that only the replaced manifests list, unless they were edited since."""
    needed = _wholes(new).union(*(files for name, files in listings.items() if name not in replaced))
    dropped = {file: sha256 for name in replaced for file, sha256 in listings[name].items() if file not in needed}
    old: list[Path] = []
    for name, sha256 in dropped.items():
        if (whole := folder / name).is_file() and not whole.is_symlink() and _joined_sha256([whole]) == sha256:
            old.append(whole)
        if whole.parent.is_dir():
            old += _pieces(whole, {sha256})
    return old


def _listings(folder: Path) -> _Listings:
    listings = {}
    for path in filter(Path.is_file, (folder / manifest.NAME, *folder.glob(f"*{export_manifest.SUFFIX}"))):
        with contextlib.suppress(KilnError):
            record = manifest.parse(path.read_bytes(), str(path), has_units=False)
            listings[path.name] = {
                name if path.name == manifest.NAME else export_manifest.flat_name(record.model, name): entry.sha256
                for name, entry in record.files.items()
            }
    return listings


def _pieces(whole: Path, listed: Collection[str]) -> list[Path]:
    """Returns a file's earlier parts, and its chunks if they join to a file with one of these hashes."""
    found, chunks = parts.earlier(whole, "parts"), parts.earlier(whole, "chunks")
    index = [chunks.pop(0)] if chunks and chunks[0].name == parts.index_name(whole.name, "chunks") else []
    for count in {chunk.name.rpartition("of")[2] for chunk in chunks}:
        if _joined_sha256(pieces := [chunk for chunk in chunks if chunk.name.endswith(f"of{count}")]) in listed:
            found += [*index, *pieces]
    return found


def _joined_sha256(pieces: list[Path]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        with piece.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
