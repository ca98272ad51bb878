"""fetch:<model>:<component>, from a server."""

import json
import os
from pathlib import Path, PurePosixPath

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import copy
from stages.fetch.download import download, download_unpinned
from stages.fetch.folder import check_external, external_needs, filling
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.protocol.fetch import FetchRemote
from stages.protocol.messages import Context
from stages.protocol.urls import beside, public


def run(params: FetchRemote, context: Context) -> None:
    folder, label = params.onnx.path, public(params.urls[0])
    with filling(folder, label):
        _link(download(params.urls, params.sha256, params.size, context.cache, context.scratch), folder / MODEL_NAME)
        needs = external_needs(folder, label)
        pins = {str(PurePosixPath(location)): sha256 for location, sha256 in params.external.items()}
        if needs.keys() - pins.keys():
            raise _unpinned(params, context, {location: pins.get(location) for location in needs})
        for location, least_bytes in needs.items():
            mirrors = [beside(url, location) for url in params.urls]
            _link(download(mirrors, pins[location], None, context.cache, context.scratch), folder / location)
            check_external(folder / location, least_bytes, public(mirrors[0]))


def _unpinned(params: FetchRemote, context: Context, pins: dict[str, str | None]) -> KilnError:
    """Downloads the unpinned files to learn their hashes. They stay in the store for the next run."""

    def current(location: str) -> str:
        return download_unpinned([beside(url, location) for url in params.urls], context.cache, context.scratch)[0]

    entry = {location: sha256 or current(location) for location, sha256 in sorted(pins.items())}
    return KilnError(
        f"{public(params.urls[0])} has external data that is not pinned. "
        "If you trust what is there now, add this beside its url:\n"
        f"  external_data: {json.dumps(entry, ensure_ascii=False)}"
    )


def _link(stored: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(stored, destination)
    except OSError:
        copy(stored, destination)
