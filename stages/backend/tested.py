"""Tells whether the target's tinygrad is the one whose internals this folder was tested with. Imports none of it."""

import functools
import hashlib
import importlib.util
from pathlib import Path

TESTED_VERSION = "0.14.0"
_COMPILER = (
    *("[!_]*.py", "codegen/**/*.py", "engine/*.py", "schedule/*.py", "uop/*.py"),
    *("nn/onnx.py", "renderer/cstyle.py", "runtime/ops_cpu.py"),
)
_COMPILER_SHA256 = "3ff67fc075f00a5d159b029301dfce4913201ff9f22379fb4f1fe6e272eb8ffc"


@functools.cache
def is_tested() -> bool:
    """By the source of its compiler: a version number stays the same over months of commits."""
    package = importlib.util.find_spec("tinygrad")
    if not package or not package.origin:
        return False
    files = sorted(file for pattern in _COMPILER for file in Path(package.origin).parent.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest() == _COMPILER_SHA256
