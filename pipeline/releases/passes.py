"""Keeps a cross-build's pass on its device beside the target's releases, where each later build of it finds it."""

from pathlib import Path

import msgspec

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import file_sha256, locked, write_atomically, write_durably
from modelkiln_runtime.format import manifest, records
from modelkiln_runtime.format.manifest import Manifest
from modelkiln_runtime.format.passes import read_passes, write_passes
from modelkiln_runtime.format.release import Release
from pipeline.plan.paths import Paths
from pipeline.state import receipts
from stages.protocol.release import pass_file


def keep(paths: Paths, folder: Path, verified: Manifest) -> None:
    """The release in `folder` has just been verified on its device. If it failed, its earlier pass is removed."""
    passes = read_passes(folder, verified)
    with locked(paths.lock):
        write_durably(pass_file(paths.passes, verified), records.encode(passes))
        try:
            with Release(own := Path(paths.release(verified.model))) as release:
                is_same = pass_file("", release.manifest) == pass_file("", verified)
        except KilnError:
            return
        if is_same:  # the release gets what its step would now write, so that the step stays fresh
            write_passes(own, passes)
            _amend(paths.receipt(f"release:{verified.model}"), own / manifest.MEASUREMENTS)


def _amend(receipt_path: str, file: Path) -> None:
    if receipt := receipts.read(receipt_path):
        amended = {name: file_sha256(file) for name in receipt.outputs if name.partition("/")[2] == file.name}
        write_atomically(
            receipt_path, msgspec.json.encode(msgspec.structs.replace(receipt, outputs=receipt.outputs | amended))
        )
