"""Finds the export formats: our own, and those that other packages offer through an entry point."""

import ast
import contextlib
import functools
import importlib
import re
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln_runtime.errors import KilnError, first_line
from stages.export import format
from stages.protocol.code import PACKAGES, ROOT, syntax_tree
from stages.protocol.export import Plugin
from stages.protocol.params import File

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "modelkiln.formats"


@functools.cache
def _offered() -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points  # this is slow, and a registry with only our formats skips it

    return {point.name: point for point in entry_points(group=GROUP) if point.name not in format.names()}


def names() -> list[str]:
    """A format that does not load is left out, so that a broken package harms only the registries that use it."""
    usable = [*format.names()]
    for name in sorted(_offered()):
        with contextlib.suppress(KilnError):
            class_of(name)
            usable.append(name)
    return usable


def exists(name: str) -> bool:
    return name in format.names() or name in _offered()


@functools.cache
def class_of(name: str) -> type[format.Export]:
    if name in format.names():
        return format.class_of(name)
    point = _offered()[name]
    what = f"the format {name} ({point.value})"
    if not re.fullmatch("[a-z][a-z0-9_]*", name):
        raise KilnError(f"{what} must be named in lower-case letters, digits and _")
    try:
        found = getattr(importlib.import_module(point.module), point.attr or "FORMAT")
    except Exception as error:
        raise KilnError(f"{what} does not load ({first_line(error)}): mend or uninstall its package") from error
    if not (isinstance(found, type) and issubclass(found, format.Export)):
        raise KilnError(f"{what} is no subclass of PickleExport or CustomExport")
    return found


@functools.cache
def plugin_of(name: str) -> Plugin | None:
    """Describes another package's format, with each file of that package that it imports. Ours give None."""
    if name in format.names():
        return None
    point = _offered()[name]
    class_of(name)
    package = point.module.partition(".")[0]
    root = Path(sys.modules[point.module].__file__ or "")
    root = root.parents[point.module.count(".") + (root.name == "__init__.py")]
    files: dict[str, File] = {}
    ours, pending = set(), set(_with_parents(point.module))
    while pending:
        module = pending.pop()
        if module.partition(".")[0] in PACKAGES and _file_of(Path(ROOT), module):
            ours.add(module)
        elif module.partition(".")[0] == package and (file := _file_of(root, module)) and file not in files:
            files[file] = File(root / file)
            pending.update(each for imported in _imports(root, file) for each in _with_parents(imported))
    return Plugin(point.module, point.attr or "FORMAT", dict(sorted(files.items())), tuple(sorted(ours)))


def _with_parents(module: str) -> Iterator[str]:
    return (module.rsplit(".", count)[0] for count in range(module.count(".") + 1))


def _file_of(root: Path, module: str) -> str | None:
    stem = module.replace(".", "/")
    return next((file for file in (f"{stem}/__init__.py", f"{stem}.py") if (root / file).is_file()), None)


def _imports(root: Path, file: str) -> Iterator[str]:
    """The full names that a file imports. Some of them are not modules, but members of one."""
    for node in ast.walk(syntax_tree((root / file).read_bytes(), file)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), ".".join(Path(file).parent.parts))
            yield from (f"{origin}.{alias.name}" for alias in node.names)
