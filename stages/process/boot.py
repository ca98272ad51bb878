"""Starts a server, under any Python: `python -P boot.py '{"package": "the folder that holds it"}'`.

Those packages are taken from exactly there, and nothing else is: the folder may be another Python's site-packages.
"""

import json
import sys
from importlib.machinery import ModuleSpec, PathFinder


class PinnedPackages:
    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


if __name__ == "__main__":
    sys.meta_path.insert(0, PinnedPackages(json.loads(sys.argv[1])))
    from stages.process.fork_server import serve

    serve()
