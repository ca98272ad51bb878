"""What `convert` and `models` share: one model is built from a registry in memory, and its files go into a folder."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import locked, remove
from modelkiln_runtime.format import parts
from pipeline.cache.local import default_folder
from pipeline.commands.parser import Argument, Options
from pipeline.project import Project
from pipeline.registry import load
from pipeline.registry.document import Document
from pipeline.registry.targets import BUILT_IN
from pipeline.tasks.run import run_steps
from pipeline.text import suggest
from stages.protocol.release import SplitRule

_VENDORED = Path("tinygrad_repo")
TINYGRAD = Argument(
    "--tinygrad", type=Path, metavar="FOLDER", help="default: ./tinygrad_repo if it exists, else the installed one"
)


def prose(options: Options) -> contextlib.AbstractContextManager[Any]:
    """JSON progress has the standard output to itself."""
    return contextlib.redirect_stdout(sys.stderr if options.variables.progress == "json" else sys.stdout)


def target_keys(name: str, folder: Path | None, **keys: Any) -> dict[str, Any]:
    """The part of a registry that chooses a built-in target, and gives it a tinygrad and any other keys."""
    if name not in BUILT_IN:
        raise KilnError(f"there is no target {name!r}: {suggest(name, BUILT_IN)}")
    folder = folder or (_VENDORED if _VENDORED.exists() else None)
    tinygrad = os.path.abspath(folder) if folder else None
    print(f"target: {name}\ntinygrad: {tinygrad or 'the installed one'}")
    return {"target": name, "targets": {name: {"tinygrad": tinygrad, **keys}}}


def build(options: Options, document: dict[str, Any], task: str, hand_over: Callable[[Project], None]) -> int:
    """The steps' folder goes after a success, as a device is short of space. After a failure it has the logs."""
    (model,) = document["models"]
    root = default_folder() / "models" / f"{model}.steps"
    text = json.dumps({"version": 1, **document}, ensure_ascii=False).encode()
    try:
        registry = load.resolve(Document(root / load.NAME, text))
    except KilnError as error:  # the user wrote no file, and so no line of one
        raise KilnError(str(error).removeprefix(f"{load.NAME}:1: ").removeprefix(f"models.{model}.")) from None
    options.output_dir.mkdir(parents=True, exist_ok=True)  # before minutes are spent on a build with nowhere to go
    with locked(f"{root}.lock"):
        with Project(registry, options.variables) as project:
            if status := run_steps(project, [task], {"always": options.force}):
                return status
            with prose(options):
                hand_over(project)
        remove(str(root))
    return 0


def deliver(files: Mapping[str, Path], folder: Path, rule: SplitRule | None, last: Mapping[str, Path] = {}) -> None:
    """Nothing there is touched until all of the new files are written. Those in `last` come last, and uncut.

    Chunks stand in for their file. Parts lie beside it, since they are only for its upload.
    """
    with tempfile.TemporaryDirectory(dir=folder, prefix=".new-") as temporary:
        new: list[str] = []
        for name, source in {**files, **last}.items():
            scheme = rule.scheme if rule and name in files and rule.cuts(name, source.stat().st_size) else None
            if scheme != "chunks":
                Path(temporary, name).parent.mkdir(exist_ok=True)
                shutil.copyfile(source, Path(temporary, name))
                new.append(name)
            if rule and scheme:
                new += [part.name for part in parts.split(source, Path(temporary), name, scheme, rule.part)]
                new.append(parts.index_name(name, scheme))
        wholes = {parts.whole_of(name) or name for name in new}
        for old in sorted(os.listdir(folder), reverse=True):  # so an index is the first to go, and the last to come
            if parts.whole_of(old) in wholes or (old in wholes and old not in new):
                (folder / old).unlink()
        for name in new:
            (folder / name).parent.mkdir(exist_ok=True)
            Path(temporary, name).replace(folder / name)
            print(f"wrote {folder / name}")
