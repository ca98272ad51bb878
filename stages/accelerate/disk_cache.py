"""Takes the place of tinygrad's own cache, an SQLite file that ignores the compiler's version and checks nothing."""

import contextlib
import hashlib
import json
import os
import sqlite3
from pathlib import Path

from modelkiln_runtime.files import locked
from stages.accelerate import patches
from stages.accelerate.store import Store
from stages.protocol.messages import Context

_locks = contextlib.ExitStack()  # they are held until the process ends


def look() -> None:
    patches.GET_BINARY.current, patches.PUT_BINARY.current  # noqa: B018


def use_our_cache(context: Context) -> None:
    """Keeps compiled binaries in the store. Steps share an SQLite file only if they keep beam searches' results."""
    store = Store(context, "binaries")

    def get(compiler: str, source: str) -> bytes | None:
        return store.get(store.key(compiler, source))

    def put(compiler: str, source: str, binary: bytes) -> None:
        store.put(store.key(compiler, source), binary)

    patches.GET_BINARY.set(get)
    patches.PUT_BINARY.set(put)
    if {"BEAM", "JITBEAM"} & context.tools.env.keys():
        patches.CACHE_FILE.set(str(_shared_database(context)))


def _shared_database(context: Context) -> Path:
    """Each toolchain has a database of its own. A damaged one is deleted."""
    tools = context.tools
    name = hashlib.sha256(json.dumps([tools.tinygrad, tools.compiler, tools.arch]).encode()).hexdigest()[:16]
    path = context.cache / "tinygrad" / f"{name}.db"
    try:
        _locks.enter_context(locked(path.with_suffix(".lock"), shared=True))  # eviction skips a locked file
        if path.exists():
            os.utime(path)
            if _is_damaged(path):
                for file in path.parent.glob(f"{path.name}*"):
                    file.unlink()
    except OSError:
        return context.scratch / path.name
    return path


def _is_damaged(path: Path) -> bool:
    try:
        with contextlib.closing(sqlite3.connect(path)) as database:
            return bool(database.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok")
    except sqlite3.DatabaseError as error:
        return not isinstance(error, sqlite3.OperationalError)  # that error only means that it is busy
