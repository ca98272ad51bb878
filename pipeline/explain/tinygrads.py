"""The files behind each tinygrad fingerprint that a target was built with, so that two can be told apart by file."""

import contextlib
import json
import os
from collections.abc import Mapping

from modelkiln_runtime.files import write_atomically
from modelkiln_runtime.format.toolchain import fingerprint
from pipeline.plan.paths import Paths

FORMAT_VERSION = 1


def remember(paths: Paths, files: Mapping[str, str]) -> None:
    if not os.path.exists(path := paths.tinygrad_table(fingerprint(files))):
        write_atomically(path, json.dumps({"version": FORMAT_VERSION, "files": files}).encode())


def recall(paths: Paths, wanted: str) -> dict[str, str] | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError), open(paths.tinygrad_table(wanted)) as file:
        files = dict(json.load(file)["files"])
        return files if fingerprint(files) == wanted else None
    return None


def differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name))
