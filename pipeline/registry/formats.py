"""Finds the export formats: our own, and those that other packages offer through an entry point."""

import ast
import contextlib
import functools
import importlib
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln_runtime.errors import KilnError, first_line
from stages.export import format
from stages.protocol.code import PACKAGES, ROOT, module_name, syntax_tree
from stages.protocol.export import Plugin
from stages.protocol.params import File
from stages.protocol.plugin_sources import import_from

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
        if plugin := plugin_of(name):
            import_from(plugin.files | plugin.others)
        found = getattr(importlib.import_module(point.module), point.attr or "FORMAT")
    except Exception as error:
        raise KilnError(f"{what} does not load ({first_line(error)}): mend or uninstall its package") from error
    if not (isinstance(found, type) and issubclass(found, format.Export)):
        raise KilnError(f"{what} is no subclass of PickleExport or CustomExport")
    return found


@functools.cache
def plugin_of(name: str) -> Plugin | None:
    """Describes another package's format, with all that it imports, and runs none of it. Ours give None."""
    if name in format.names():
        return None
    point = _offered()[name]
    package = point.module.partition(".")[0]
    files: dict[str, File] = {}
    ours, libraries, pending = set(), dict[str, str](), set(_with_parents(point.module))
    while pending:
        top = (module := pending.pop()).partition(".")[0]
        if top in PACKAGES:
            ours.update([module] if _file_of(Path(ROOT), module) else [])
        elif top != package and (versions := _library(top, point)) is not None:
            libraries |= versions
        else:
            for root in _roots(top):
                if (file := _file_of(root, module)) and file not in files:
                    files[file] = File(root / file)
                    pending.update(each for imported in _imports(root, file) for each in _with_parents(imported))
    own = {file: files[file] for file in sorted(files) if module_name(file).partition(".")[0] == package}
    others = {file: files[file] for file in sorted(files) if file not in own}
    return Plugin(point.module, point.attr or "FORMAT", own, tuple(sorted(ours)), others, libraries)


@functools.cache
def _roots(top: str) -> list[Path]:
    """The folders from which a top-level module would be imported. A namespace package may have several."""
    try:
        spec = find_spec(top)
    except (ImportError, ValueError):
        return []
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(place).parent for place in places if place]


def _library(top: str, point: "EntryPoint") -> dict[str, str] | None:
    """Gives the versions that stand for a module in a key, or None where only its files can."""
    if top in sys.stdlib_module_names or top == "tinygrad":  # the toolchain has these
        return {}
    if not all(root.name in ("site-packages", "dist-packages") for root in _roots(top)):
        return None
    from importlib.metadata import version

    names = [name for name in _installed().get(top, ()) if name]
    return {name: version(name) for name in names} if names and not (point.dist and point.dist.name in names) else None


@functools.cache
def _installed() -> Mapping[str, list[str]]:
    """The names of the installed packages that bring each top-level module."""
    from importlib.metadata import packages_distributions

    return packages_distributions()


def _with_parents(module: str) -> Iterator[str]:
    return (module.rsplit(".", count)[0] for count in range(module.count(".") + 1))


def _file_of(root: Path, module: str) -> str | None:
    stem = module.replace(".", "/")
    return next((file for file in (f"{stem}/__init__.py", f"{stem}.py") if (root / file).is_file()), None)


def _imports(root: Path, file: str) -> Iterator[str]:
    """The full names that a file imports. Some of them are not modules, but members of one."""
    with contextlib.suppress(SyntaxError, ImportError):  # the error shows if the file is ever run
        for node in ast.walk(syntax_tree((root / file).read_bytes(), file)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), ".".join(Path(file).parent.parts))
                yield from (f"{origin}.{alias.name}" for alias in node.names)
