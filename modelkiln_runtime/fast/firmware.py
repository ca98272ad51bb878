"""Starts an AMD eGPU from the firmware that is on the device. tinygrad would download it, and a car is offline."""

import hashlib
import sys
from pathlib import Path

from tinygrad import helpers

from ..errors import KilnError


def _unpack(file: Path) -> bytes | None:
    try:
        import zstandard
    except ImportError:
        raise KilnError(f"reading {file} needs zstandard: run `pip install zstandard`") from None
    try:
        return zstandard.ZstdDecompressor().decompressobj().decompress(file.read_bytes())
    except zstandard.ZstdError:
        return None


def prefer_local(folder: Path = Path("/lib/firmware")) -> None:
    """A file is used only if it has the hash that tinygrad asks for. Otherwise tinygrad downloads as before."""
    if not hasattr(helpers, "fetch_fw"):  # an older tinygrad names no hash, and keeps its own downloads
        return
    download = helpers.fetch_fw

    def fetch_fw(path: str, name: str, sha256: str) -> bytes:
        file = folder / path / f"{name}.zst"
        if file.is_file() and (blob := _unpack(file)) and hashlib.sha256(blob).hexdigest() == sha256:
            return blob
        return download(path, name, sha256)

    # The driver holds the function under a name of its own, once it has been imported.
    for module in (helpers, sys.modules.get("tinygrad.runtime.support.am.amdev", helpers)):
        vars(module)["fetch_fw"] = fetch_fw
