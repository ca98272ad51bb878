"""Imports a format that comes from another package, from just the files that are in the step's key."""

import importlib
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from modelkiln_runtime.errors import KilnError, first_line
from stages.protocol.export import Plugin
from stages.protocol.plugin_sources import import_from


def load(plugin: Plugin) -> Any:
    """Imports from copies, so the target's Python need not have the package, and no file outside the key can run."""
    root = Path(tempfile.mkdtemp())
    for name, file in plugin.files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file.path, root / name)
        for package in Path(name).parents[:-1]:  # without `__init__.py`, Python would also search the installed package
            (root / package / "__init__.py").touch()
    sys.path.insert(0, str(root))
    import_from(plugin.others)
    try:
        return getattr(importlib.import_module(plugin.module), plugin.name)
    except Exception as error:
        raise KilnError(
            f"{plugin.module} does not load ({first_line(error)}): a step gets only the modules of that package "
            "that it names in import statements, and no data files"
        ) from error
