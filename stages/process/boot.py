"""Starts a server, under any Python: `python -P boot.py '{"package": "the folder that holds it"}' BYTECODE_FOLDER`.

Those packages are taken from exactly there, and nothing else is: the folder may be another Python's site-packages.
This file imports nothing of ours until it is sure that the code which runs is the code on the disk.
"""

import _imp
import contextlib
import hashlib
import json
import marshal
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import MAGIC_NUMBER, cache_from_source
from types import CodeType

_IN_KEYS = ("stages", "modelkiln_runtime", "tinygrad", "extra")  # an old tinygrad's ONNX reader is in the last
_CHECKSUM_BYTES = 32


class PinnedPackages:
    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def keep_bytecode_in(folder: str) -> None:
    """Python trusts a .pyc file for as long as its source has the same size and time, which tar and Nix keep.

    So code that is in keys gets its bytecode by the hash of its source. So does a library that came with none.
    """
    usual = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        if fullname.partition(".")[0] not in _IN_KEYS and os.path.exists(cache_from_source(loader.path)):
            return usual(loader, fullname)
        source = loader.get_data(loader.path)
        file = f"{folder}/{hashlib.sha256(b'%s%d ' % (MAGIC_NUMBER, sys.flags.optimize) + source).hexdigest()}"
        if (bytecode := _read(file)) is None:
            _write(file, bytecode := marshal.dumps(loader.source_to_code(source, loader.path)))
        code: CodeType = marshal.loads(bytecode)
        # Equal files share their bytecode, so it is given this one's path, as Python does for a .pyc file that moved.
        _imp._fix_co_filename(code, loader.path)  # type: ignore[attr-defined]
        return code

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]


def _read(file: str) -> bytes | None:
    with contextlib.suppress(OSError), open(file, "rb") as opened:
        checksum, bytecode = opened.read(_CHECKSUM_BYTES), opened.read()
        return bytecode if hashlib.sha256(bytecode).digest() == checksum else None
    return None


def _write(file: str, bytecode: bytes) -> None:
    """It needs no lock and no renaming, since a file that is written in part fails its checksum."""
    with contextlib.suppress(OSError):  # a folder that is full or read-only only costs time
        os.makedirs(os.path.dirname(file), exist_ok=True)
        with open(file, "wb") as opened:
            opened.write(hashlib.sha256(bytecode).digest() + bytecode)


if __name__ == "__main__":
    sys.meta_path.insert(0, PinnedPackages(json.loads(sys.argv[1])))
    keep_bytecode_in(sys.argv[2])
    from stages.process.fork_server import serve

    serve()
