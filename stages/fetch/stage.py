"""fetch:<model>:<component>: brings a model in as a folder that holds model.onnx and its external data."""

import hashlib
import json
import os
import shutil
from pathlib import Path, PurePosixPath

from modelkiln_runtime.errors import KilnError
from stages.fetch.download import download, download_unpinned, wrong_hash
from stages.onnx_io.onnx_wire import MODEL_NAME, external_sizes
from stages.onnx_io.sniffing import HEAD_BYTES, wrong_content
from stages.protocol.request import Request
from stages.protocol.urls import beside, public

_BLOCK_BYTES = 1 << 20


def run(request: Request) -> None:
    remote = "urls" in request.params
    label = public(request.params["urls"][0]) if remote else request.params["label"]
    try:
        request.outputs["onnx"].mkdir(parents=True)
        (_fetch_remote if remote else _fetch_local)(request, label, request.outputs["onnx"])
    except OSError as error:
        raise KilnError(f"cannot fetch {label}: {error}") from error


def _fetch_local(request: Request, label: str, folder: Path) -> None:
    roles = sorted(role for role in request.inputs if role.startswith("part/")) or ["file"]
    digest = _copy(request, roles, label, folder / MODEL_NAME)
    if "sha256" in request.inputs and digest.encode() not in request.inputs["sha256"].read_bytes().lower():
        raise KilnError(f"the parts of {label} do not join to the hash in {label}.sha256: copy them all again")
    needs = _external_needs(folder, label)  # first, because "a Git LFS pointer" says more than "the wrong hash"
    if (pinned := request.params.get("sha256")) and digest != pinned:
        raise KilnError(f"{label} {wrong_hash(digest, pinned, (folder / MODEL_NAME).stat().st_size)}")
    for location, least_bytes in needs.items():
        name = f"{location}, the external data of {label},"
        _copy(request, [f"external/{location}"], name, folder / location)
        _check_external(folder / location, least_bytes, name)


def _fetch_remote(request: Request, label: str, folder: Path) -> None:
    urls, params = request.params["urls"], request.params
    _link(download(urls, params["sha256"], params.get("size"), request.cache, request.scratch), folder / MODEL_NAME)
    needs = _external_needs(folder, label)
    pins = {str(PurePosixPath(location)): sha256 for location, sha256 in (params.get("external") or {}).items()}
    if needs.keys() - pins.keys():
        raise _unpinned(request, label, {location: pins.get(location) for location in needs})
    for location, least_bytes in needs.items():
        mirrors = [beside(url, location) for url in urls]
        _link(download(mirrors, pins[location], None, request.cache, request.scratch), folder / location)
        _check_external(folder / location, least_bytes, public(mirrors[0]))


def _unpinned(request: Request, label: str, pins: dict[str, str | None]) -> KilnError:
    """Downloads the unpinned files to learn their hashes. They stay in the store for the next run."""
    entry = {location: sha256 or _current_sha256(request, location) for location, sha256 in sorted(pins.items())}
    return KilnError(
        f"{label} has external data that is not pinned. If you trust what is there now, add this beside its url:\n"
        f"  external_data: {json.dumps(entry, ensure_ascii=False)}"
    )


def _current_sha256(request: Request, location: str) -> str:
    mirrors = [beside(url, location) for url in request.params["urls"]]
    return download_unpinned(mirrors, request.cache, request.scratch)[0]


def _external_needs(folder: Path, label: str) -> dict[str, int]:
    with (folder / MODEL_NAME).open("rb") as file:
        needs = external_sizes(file, label)
    if any(PurePosixPath(location).parts[0].lower() == MODEL_NAME for location in needs):
        raise KilnError(f"{label} keeps external data under the name {MODEL_NAME}: save it under another")
    return needs


def _check_external(path: Path, least_bytes: int, name: str) -> None:
    with path.open("rb") as file:
        if complaint := wrong_content(file.read(HEAD_BYTES)):
            raise KilnError(f"{name} {complaint}")
    if (size := path.stat().st_size) < least_bytes:
        raise KilnError(f"{name} is truncated: it has {size} bytes, and the model needs {least_bytes}")


def _copy(request: Request, roles: list[str], name: str, destination: Path) -> str:
    """Joins the inputs and returns their sha256. A link would let a later edit of the user's file into the build."""
    whole = hashlib.sha256()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with destination.open("xb") as output:
        for role in roles:
            if role not in request.inputs or not request.inputs[role].is_file():
                raise KilnError(f"{name} does not exist, or is not a file")
            own = hashlib.sha256() if len(roles) > 1 else whole
            with request.inputs[role].open("rb") as source:
                while block := source.read(_BLOCK_BYTES):
                    output.write(block)
                    for digest in {whole, own}:
                        digest.update(block)
            if request.digests.get(role) not in (None, own.hexdigest()):
                raise KilnError(f"{name} changed during the build: run again")
    return whole.hexdigest()


def _link(stored: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(stored, destination)
    except OSError:
        shutil.copyfile(stored, destination)
