"""split:<model>: cuts the oversized files of a release into parts, and lists every file."""

from collections.abc import Mapping
from pathlib import Path

from modelkiln_runtime.format import parts
from modelkiln_runtime.format.manifest import Blob, FileEntry
from stages.protocol.messages import Context
from stages.protocol.params import File
from stages.protocol.release import SplitFiles


def run(params: SplitFiles, context: Context) -> None:
    folder = params.parts.path
    folder.mkdir()
    listing = {}
    for name, source in single_files(params.shipped).items():
        rule = params.export_rules.get(name.partition("/")[0], params.rule)
        pieces: list[Path] = []
        index: list[Path] = []
        size = source.path.stat().st_size
        if rule.cuts(name, size):
            whole = folder / name
            whole.parent.mkdir(exist_ok=True)
            pieces = parts.split(source.path, whole.parent, whole.name, rule.scheme, rule.part)
            index = [whole.with_name(parts.index_name(whole.name, rule.scheme))]
        listing[name] = FileEntry(size, source.sha256, _blobs(folder, pieces), _blobs(folder, index))
    params.listing.write(listing)


def single_files(shipped: Mapping[str, File]) -> dict[str, File]:
    """Returns the files by their names in the release, with each export's folder replaced by the files in it."""
    files: dict[str, File] = {}
    for name, file in shipped.items():
        inside = {f"{name}/{inner}": File(file.path / inner, sha256) for inner, sha256 in file.files.items()}
        files |= inside if file.path.is_dir() else {name: file}
    return files


def _blobs(folder: Path, paths: list[Path]) -> dict[str, Blob]:
    return {path.relative_to(folder).as_posix(): Blob.of(path) for path in paths}
