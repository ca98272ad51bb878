"""Lists and hands over footage on the device that holds it. That needs only the standard library."""

import shutil
from pathlib import Path

from stages.protocol.footage import CopyFootage, DeviceFile, ListFootage
from stages.protocol.messages import Context
from stages.protocol.segments import segments_of


def run(params: ListFootage | CopyFootage, context: Context) -> list[list[DeviceFile]] | None:
    if isinstance(params, ListFootage):
        return _listed(Path(params.path))
    for file in params.files:
        (copy := params.folder.path / file.place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file.path, copy)
    return None


def _listed(footage: Path) -> list[list[DeviceFile]]:
    def described(path: Path, *inside: str) -> DeviceFile:
        status = path.stat()
        return DeviceFile(str(path), "/".join([footage.name, *inside]), status.st_size, int(status.st_mtime))

    if footage.is_file():
        return [[described(footage)]]
    return [
        [described(path, str(segment.number), name) for name, path in segment.used_files.items()]
        for segment in segments_of(footage)
        if segment.files
    ]
