"""Imports a plugin's modules from the very files that are in its key, and never from bytecode."""

import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType

from stages.protocol.code import module_name
from stages.protocol.params import File


class _SourceOnly(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _Finder:
    def __init__(self, files: Mapping[str, File]) -> None:
        self._files = {module_name(name): (name, file.location) for name, file in files.items()}

    def find_spec(self, module: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        """Where the package is installed here too, the module finds that one's data files and extensions."""
        if module not in self._files:
            return None
        (name, location), installed = self._files[module], PathFinder.find_spec(module, path)
        origin = installed.origin if installed and installed.origin else location
        folders = [origin.rpartition("/")[0]] if name.endswith("/__init__.py") else None
        loader = _SourceOnly(module, location)
        spec = spec_from_file_location(module, origin, loader=loader)
        assert spec
        spec.submodule_search_locations = folders
        return spec


def import_from(files: Mapping[str, File]) -> None:
    """`files` has each file by its path below sys.path. This holds for the rest of the process."""
    sys.meta_path.insert(0, _Finder(files))
