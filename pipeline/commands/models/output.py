"""The output folder, which gets an export's files directly."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from modelkiln_runtime.format import parts


def deliver(export: Path, folder: Path, limit_bytes: int, part_bytes: int) -> None:
    """Nothing there is touched until all of the new files are written."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".new-") as temporary:
        names = sorted(os.listdir(export))
        for name in names:
            copy = shutil.copyfile(export / name, Path(temporary, name))
            if copy.stat().st_size > limit_bytes:
                parts.split(copy, copy.parent, name, "parts", part_bytes)
        for old in sorted(os.listdir(folder), reverse=True):  # so an index is the first to go, and the last to come
            if parts.whole_of(old) in names:
                (folder / old).unlink()
        for new in sorted(os.listdir(temporary)):
            Path(temporary, new).replace(folder / new)
            print(f"wrote {folder / new}")


def remove_older(folder: Path, model: str) -> None:
    """The model's files from when each component had its own. A second `driving` marks another model's file."""
    older = re.compile(rf"{re.escape(model)}_driving_(?!.*driving_).*_(tinygrad|metadata)\.pkl")
    for name in sorted(os.listdir(folder)):
        if older.fullmatch(parts.whole_of(name) or name):
            (folder / name).unlink()
            print(f"removed {folder / name}")
