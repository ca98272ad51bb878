"""The files on disk that a local ONNX source consists of, which only the disk and the file itself can tell."""

import hashlib
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import file_sha256
from modelkiln_runtime.format import parts
from pipeline.digests import Digests
from stages.onnx_io import onnx_wire
from stages.protocol.fetch import FetchLocal
from stages.protocol.params import File


def with_source_files(params: FetchLocal, digests: Digests) -> FetchLocal:
    """`params` names the whole file. This gives its parts where it has those instead, and its external data."""
    path = params.pieces[0].location
    paths = list(map(str, _pieces(path))) or [path]
    params = replace(params, pieces=tuple(map(File, paths)))
    if not all(map(os.path.isfile, paths)):
        return params
    content = " ".join(map(digests.file, paths))
    locations = digests.fact(f"external data {path}", content, lambda: _external_locations(paths))
    index = File(parts.index_name(path, "parts")) if paths != [path] and parts.recorded_sha256(Path(path)) else None
    external = {location: File(os.path.join(os.path.dirname(path), location)) for location in locations}
    return replace(params, index=index, external=external)


def hashes(path: Path) -> tuple[str, dict[str, str]]:
    """Returns the sha256 of an ONNX file, whole or in parts, and of its external data. Any other file is refused."""
    with ExitStack() as stack:
        whole = parts.joined([stack.enter_context(piece.open("rb")) for piece in _pieces(str(path)) or [path]])
        locations = onnx_wire.external_locations(whole, str(path))
        whole.seek(0)
        digest = hashlib.file_digest(whole, "sha256").hexdigest()  # type: ignore[call-overload]
    for location in locations:
        if not (path.parent / location).is_file():
            raise KilnError(f"{location}, the external data of {path}, does not exist, or is not a file")
    return digest, {location: file_sha256(path.parent / location) for location in locations}


def _pieces(path: str) -> list[Path]:
    return [] if os.path.exists(path) else parts.find(Path(path))


def _external_locations(paths: list[str]) -> list[str]:
    with ExitStack() as stack:
        try:
            return onnx_wire.external_locations(parts.joined([stack.enter_context(open(path, "rb")) for path in paths]))
        except KilnError:  # the fetch meets the same fault, and names it better
            return []
