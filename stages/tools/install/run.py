"""`modelkiln install`, in a process that has the target's device and tinygrad."""

import contextlib
import os
import shutil
from pathlib import Path

from modelkiln_runtime.comma import state as comma
from modelkiln_runtime.errors import KilnError, full_disk
from modelkiln_runtime.files import file_sha256
from modelkiln_runtime.format import export_manifest, manifest
from modelkiln_runtime.format.containers import SPTG
from modelkiln_runtime.format.toolchain import fingerprint, tinygrad_files
from modelkiln_runtime.verify import verify
from stages.protocol.install import FindInstall, Install, Undo
from stages.protocol.messages import Context
from stages.tools.install import history
from stages.tools.install.history import InstallRecord, Swap

_DEVICE = "the device"
_VENDORED = "tinygrad_repo/tinygrad"


def run(params: Install | FindInstall | Undo, context: Context) -> tuple[str, ...] | int:
    folder = Path(params.folder)
    is_new = not os.path.lexists(folder)
    try:
        if isinstance(params, Install):
            size = sum(piece.path.stat().st_size for pieces in params.files.values() for piece in pieces)
            comma.check_room([folder], lambda: size, _DEVICE)
            folder.mkdir(exist_ok=True)
        elif is_new:
            raise _nothing_to_undo(folder, None)
        with history.opened(folder) as swaps:
            if isinstance(params, Install):
                return _install(params, folder, swaps)
            return _find(folder, params.model, swaps) if isinstance(params, FindInstall) else _undo(params, swaps)
    except OSError as error:
        advice = "free some space there" if full_disk(error) else "give --to a folder that can be written to"
        raise KilnError(f"cannot change {folder} ({error.strerror}): {advice}") from None
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()


def _install(params: Install, folder: Path, swaps: list[Swap]) -> tuple[str, ...]:
    lines = []
    for unfinished in (swap for swap in swaps if swap.is_unfinished):
        unfinished.take_back()
        lines.append("first put back the files of an interrupted install")
    swap = Swap(folder, swaps[-1].number + 1 if swaps else 1)
    swap.new.mkdir(parents=True)
    for name, pieces in params.files.items():
        with (swap.new / name).open("wb") as whole:
            for piece in pieces:
                with piece.path.open("rb") as file:
                    shutil.copyfileobj(file, whole)
    lines.append(_verified(swap.new / params.manifest, folder))
    files = {name: file_sha256(swap.new / name) for name in params.files}
    leaving = _outdated(folder, swap.new / params.manifest)
    if leaving == files.keys() and all(history.holds(folder / name, sha256) for name, sha256 in files.items()):
        return *lines, f"{folder} holds these very files already"
    comma.check_parked(_DEVICE)  # the guard would end this process, which is better done before the swap than in it
    swap.put_in(InstallRecord(history.FORMAT_VERSION, params.model, files), leaving)
    history.prune([*(each for each in swaps if each.is_recorded), swap])
    kept = f", and kept the {len(leaving)} that they replace" if leaving else ""
    return *lines, f"installed {params.model}: put {len(files)} files in {folder}{kept}"


def _verified(path: Path, folder: Path) -> str:
    record = _parsed(path)
    verdict = verify(path, outlasts=False).judged(bool(record.every_unit()), allow_unchecked=True)
    if problems := (*verdict.problems, *_tinygrad_problems(record, folder)):
        raise KilnError(f"{record.model} did not pass on its device, so nothing was installed: {'; '.join(problems)}")
    return verdict.report(record.model).replace("; it now loads", "")


def _tinygrad_problems(record: manifest.Manifest, folder: Path) -> list[str]:
    """This process has the target's tinygrad, but the fork will load the files with its own."""
    containers = {container for export in record.exports.values() for container in export.files.values()}
    checkouts = (*folder.resolve().parents, comma.path("data/openpilot"))
    package = next((path for checkout in checkouts if (path := checkout / _VENDORED).is_dir()), None)
    if not package or containers <= {None, SPTG} or not record.every_unit():
        return []
    if fingerprint(tinygrad_files(str(package))) == record.toolchain.tinygrad:
        return []
    return [f"it was built with another tinygrad than {package}: update the fork there, or build with that one"]


def _outdated(folder: Path, new_manifest: Path) -> set[str]:
    """Names what must leave: the files in any earlier form, the manifests of those, and this export's other files."""
    new = _listed_by(new_manifest)
    listed = {path.name: _listed_by(path) for path in folder.iterdir() if export_manifest.is_one(path)}
    earlier = listed.pop(new_manifest.name, {})
    replaced = {name for name, files in listed.items() if any(new[file] != files[file] for file in files.keys() & new)}
    still_needed = {file for name in listed.keys() - replaced for file in listed[name]}
    expected_outputs = {file for name in replaced for file in listed[name] if file.endswith(".npz")}
    wholes = {*new, new_manifest.name, *((earlier.keys() | expected_outputs) - still_needed)}
    leaving = history.forms_of(wholes, folder) | replaced
    for path in (folder / name for name in sorted(leaving)):
        if path.is_dir() and not path.is_symlink():
            raise KilnError(f"the folder {path} is in the way of a file: move it")
    return leaving


def _listed_by(path: Path) -> dict[str, str]:
    """Returns the sha256 of each whole file that an export's manifest lists, or none if it cannot be read."""
    try:
        record = _parsed(path)
    except (KilnError, OSError):
        return {}
    return {export_manifest.flat_name(record.model, name): entry.sha256 for name, entry in record.files.items()}


def _parsed(path: Path) -> manifest.Manifest:
    with path.open("rb") as file:
        return manifest.parse(file.read(manifest.MAX_BYTES + 1), str(path), has_units=False)


def _find(folder: Path, model: str | None, swaps: list[Swap]) -> int:
    """An interrupted install or undo comes first, whichever model is named."""
    unfinished = (swap for swap in swaps if swap.is_unfinished)
    finished = (swap for swap in reversed(swaps) if model in (None, swap.record().model))
    if not (swap := next(unfinished, None) or next(finished, None)):
        raise _nothing_to_undo(folder, model)
    return swap.number


def _undo(params: Undo, swaps: list[Swap]) -> tuple[str, ...]:
    if not (swap := next((swap for swap in swaps if swap.number == params.number), None)):
        return ("it has been undone",)  # the link dropped after an earlier try had finished
    record, later = swap.record(), swaps[swaps.index(swap) + 1 :]
    model, shared = record.model, [name for each in later for name in each.record().files if name in record.files]
    if not swap.is_unfinished and (changed := shared or swap.changed_since()):
        raise KilnError(
            f"{params.folder}/{changed[0]} has been replaced since {model} was installed: "
            "undo any later install first, or else move that file away"
        )
    comma.check_parked(_DEVICE)
    swap.take_back()
    return (f"undid the install of {model}: {params.folder} has its earlier files again",)


def _nothing_to_undo(folder: Path, model: str | None) -> KilnError:
    return KilnError(f"there is no install {f'of {model} ' if model else ''}to undo in {folder}: check --to")
