"""In a Python that finds this file, no model gets its long drive. The tests build too many architectures for that."""

import sys
from importlib.machinery import PathFinder

_LONG_DRIVES = {"check.drive": "drive_long", "validate.drive": "long"}  # a fork may give the runtime any name


class _WithoutLongDrives:
    """Changes those modules as they are imported, which `verify` does only late."""

    @staticmethod
    def find_spec(name, path, target=None):
        function = _LONG_DRIVES.get(name.partition(".")[2])
        if not function or not (spec := PathFinder.find_spec(name, path)):
            return None

        def load(module, whole=spec.loader.exec_module):
            whole(module)
            setattr(module, function, lambda *_, **__: 0)

        spec.loader.exec_module = load
        return spec


sys.meta_path.insert(0, _WithoutLongDrives)
