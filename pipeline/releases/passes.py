"""Keeps a cross-build's pass on its device beside the target's releases, where each later build of it finds it."""

import json
from pathlib import Path

import msgspec

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import file_sha256, locked, write_atomically, write_durably
from modelkiln_runtime.format import manifest, records
from modelkiln_runtime.format.manifest import Manifest
from modelkiln_runtime.format.release import Release
from pipeline.plan.paths import Paths
from pipeline.state import receipts
from stages.protocol.release import pass_file


def has_passed(folder: Path, built: Manifest) -> bool:
    """Whether the release in `folder` has a pass for each of its units, as they are now."""
    try:
        passes = json.loads((folder / manifest.MEASUREMENTS).read_bytes())[manifest.ON_DEVICE]
        return all(passes[name]["sha256"] == built.files[unit.file].sha256 for name, unit in built.every_unit().items())
    except (OSError, ValueError, LookupError, TypeError):
        return False


def keep(paths: Paths, folder: Path, verified: Manifest) -> None:
    """Of the release in `folder`, which has just been verified on its device. A failure takes an earlier pass away."""
    passes = json.loads((folder / manifest.MEASUREMENTS).read_bytes()).get(manifest.ON_DEVICE, {})
    with locked(paths.lock):
        write_durably(pass_file(paths.passes, verified), records.encode(passes))
        try:
            with Release(own := Path(paths.release(verified.model))) as release:
                is_same = pass_file("", release.manifest) == pass_file("", verified)
        except KilnError:
            return
        if is_same:  # it gets what its step would now write, and so that step stays fresh
            measured = json.loads((path := own / manifest.MEASUREMENTS).read_bytes())
            write_durably(path, records.encode(measured | {manifest.ON_DEVICE: passes}))
            _amend(paths.receipt(f"release:{verified.model}"), path)


def _amend(receipt_path: str, file: Path) -> None:
    if receipt := receipts.read(receipt_path):
        amended = {name: file_sha256(file) for name in receipt.outputs if name.partition("/")[2] == file.name}
        write_atomically(
            receipt_path, msgspec.json.encode(msgspec.structs.replace(receipt, outputs=receipt.outputs | amended))
        )
