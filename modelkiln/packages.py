"""Lets a project have its own `pipeline` or `stages`: our code sees our packages, and the user's code sees theirs."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Collection, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_NAMES = ("pipeline", "stages")

_users_modules: dict[str, ModuleType] = {}  # while they are out of sys.modules
_running_folders: list[str] = []  # the folders whose code is running


def take_ours() -> None:
    """Imports our packages from beside this one, wherever sys.path would have led."""
    for name in _NAMES:
        if name in sys.modules and not _is_ours(name, sys.modules[name].__spec__):
            _users_modules.update(_unload([name]))
        if name not in sys.modules:
            spec = PathFinder.find_spec(name, [ROOT])
            assert spec and spec.loader
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])


@contextlib.contextmanager
def users_code(folder: str) -> Iterator[None]:
    """Within this, imports look in the user's folder first, as they do under doit. No step may run meanwhile."""
    found = {name: PathFinder.find_spec(name, [folder]) for name in _NAMES}
    shadowed = [name for name, spec in found.items() if spec and spec.origin and not _is_ours(name, spec)]
    ours = _unload(shadowed)
    sys.modules.update({name: module for name, module in _users_modules.items() if name.partition(".")[0] in shadowed})
    sys.path.insert(0, folder)
    _running_folders.append(folder)
    try:
        yield
    finally:
        _running_folders.pop()
        sys.path.remove(folder)
        _users_modules.update(_unload(shadowed))
        sys.modules.update(ours)


def users_code_is_running() -> bool:
    return bool(_running_folders)


def is_another_checkout(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, "modelkiln", "packages.py")) and not os.path.samefile(folder, ROOT)


def _is_ours(name: str, spec: ModuleSpec | None) -> bool:
    origin = spec.origin if spec else None
    return origin is not None and os.path.realpath(origin) == os.path.realpath(f"{ROOT}/{name}/__init__.py")


def _unload(packages: Collection[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}
