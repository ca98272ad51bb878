"""split:<model>: cuts the oversized files of a release into parts, and lists every file."""

from pathlib import Path

from modelkiln_runtime.format import parts, records
from modelkiln_runtime.format.manifest import Blob, FileEntry
from stages.protocol.request import Request


def run(request: Request) -> None:
    folder = request.outputs["parts"]
    folder.mkdir()
    listing = {}
    for name, source in shipped(request).items():
        rule = request.params.get("exports", {}).get(name.partition("/")[0], request.params["split"])
        pieces: list[Path] = []
        index: list[Path] = []
        if (size := source.stat().st_size) > rule["limit"]:
            whole = folder / name
            whole.parent.mkdir(exist_ok=True)
            pieces = parts.split(source, whole.parent, whole.name, rule["scheme"], rule["part"])
            index = [whole.with_name(parts.index_name(whole.name, rule["scheme"]))]
        listing[name] = FileEntry(size, request.digests[f"file:{name}"], _blobs(folder, pieces), _blobs(folder, index))
    records.write(request.outputs["listing"], listing)


def shipped(request: Request) -> dict[str, Path]:
    """By name in the release. The input of an export is a folder."""
    files: dict[str, Path] = {}
    for name, path in request.inputs_named("file").items():
        files |= {f"{name}/{file.name}": file for file in sorted(path.iterdir())} if path.is_dir() else {name: path}
    return files


def _blobs(folder: Path, paths: list[Path]) -> dict[str, Blob]:
    return {path.relative_to(folder).as_posix(): Blob.of(path) for path in paths}
