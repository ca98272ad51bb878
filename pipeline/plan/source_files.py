"""The files on disk that a local ONNX source consists of, which only the disk and the file itself can tell."""

import hashlib
import os
from contextlib import ExitStack
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import parts
from pipeline.digests import Digests
from stages.onnx_io import onnx_wire


def source_files(path: str, digests: Digests) -> dict[str, str]:
    """By role: the file or its parts, and its external data."""
    pieces = _pieces(path)
    files = {f"part/{index:02}": str(piece) for index, piece in enumerate(pieces)} or {"file": path}
    if not all(map(os.path.isfile, files.values())):
        return files
    content = " ".join(map(digests.file, files.values()))
    locations = digests.fact(f"external data {path}", content, lambda: _external_locations(list(files.values())))
    if pieces and parts.recorded_sha256(Path(path)):
        files["sha256"] = parts.index_name(path, "parts")
    return files | {f"external/{location}": os.path.join(os.path.dirname(path), location) for location in locations}


def model_sha256(path: Path) -> str:
    """Of an ONNX file, whole or in parts. What is no such file is refused."""
    with ExitStack() as stack:
        whole = parts.joined([stack.enter_context(piece.open("rb")) for piece in _pieces(str(path)) or [path]])
        onnx_wire.external_locations(whole, str(path))
        whole.seek(0)
        return hashlib.file_digest(whole, "sha256").hexdigest()  # type: ignore[call-overload,no-any-return]


def _pieces(path: str) -> list[Path]:
    return [] if os.path.exists(path) else parts.find(Path(path))


def _external_locations(paths: list[str]) -> list[str]:
    with ExitStack() as stack:
        try:
            return onnx_wire.external_locations(parts.joined([stack.enter_context(open(path, "rb")) for path in paths]))
        except KilnError:  # the fetch meets the same fault, and names it better
            return []
