"""fetch:<model>:<component>, from the user's own files."""

import hashlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import file_sha256, reflink
from stages.fetch.download import wrong_hash
from stages.fetch.folder import check_external, external_needs, filling
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.protocol.fetch import FetchLocal
from stages.protocol.messages import Context
from stages.protocol.params import File

_BLOCK_BYTES = 1 << 20


def run(params: FetchLocal, context: Context) -> None:
    folder, label = params.onnx.path, params.label
    with filling(folder, label):
        digest = _copy(params.pieces, label, folder / MODEL_NAME)
        if params.index and digest.encode() not in params.index.path.read_bytes().lower():
            raise KilnError(f"the parts of {label} do not join to the hash in {label}.sha256: copy them all again")
        # This comes first, because "a Git LFS pointer" says more than "the wrong hash".
        needs = external_needs(folder, label)
        if params.sha256 and digest != params.sha256:
            raise KilnError(f"{label} {wrong_hash(digest, params.sha256, (folder / MODEL_NAME).stat().st_size)}")
        pins = {str(PurePosixPath(location)): sha256 for location, sha256 in params.external_sha256.items()}
        if unused := pins.keys() - needs.keys():
            raise KilnError(f"{label} has no external data {min(unused)}: take it out of `external_data`")
        for location, least_bytes in needs.items():
            name = f"{location}, the external data of {label},"
            digest = _copy([params.external.get(location)], name, folder / location)
            check_external(folder / location, least_bytes, name)
            if digest != pins.get(location, digest):
                raise KilnError(f"{name} {wrong_hash(digest, pins[location], (folder / location).stat().st_size)}")


def _copy(pieces: Sequence[File | None], name: str, destination: Path) -> str:
    """Joins the pieces and returns their sha256. A hard link would let the user's later edits into the build."""
    whole = hashlib.sha256()
    destination.parent.mkdir(parents=True, exist_ok=True)
    if len(pieces) == 1 and (only := pieces[0]) and only.path.is_file() and reflink(only.path, destination):
        if only.sha256 not in ("", found := file_sha256(destination)):
            raise KilnError(f"{name} changed during the build: run again")
        return found
    with destination.open("xb") as output:
        for piece in pieces:
            if not piece or not piece.path.is_file():
                raise KilnError(f"{name} does not exist, or is not a file")
            own = hashlib.sha256() if len(pieces) > 1 else whole
            with piece.path.open("rb") as source:
                while block := source.read(_BLOCK_BYTES):
                    output.write(block)
                    for digest in {whole, own}:
                        digest.update(block)
            if piece.sha256 not in ("", own.hexdigest()):
                raise KilnError(f"{name} changed during the build: run again")
    return whole.hexdigest()
