"""The source that a stage runs: its module, and all of ours that it imports."""

import ast
import os

import stages
from modelkiln_runtime.format.toolchain import fingerprint
from pipeline.digests import Digests

PACKAGES = ("stages", "modelkiln_runtime")
ROOT = os.path.dirname(os.path.dirname(stages.__file__))
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")  # where a statement holds others


def stage_digest(stage: str, digests: Digests, plugin: str | None = None) -> str:
    found: dict[str, str] = {}
    pending = ["stages.process.fork_server", f"stages.{stage}", *filter(None, [plugin])]
    while pending:
        module = pending.pop()
        if module not in found and (path := _file_of(module)):
            found[module] = digest = digests.file(path)
            pending += digests.fact(f"imports {module} {digest}", lambda: _imports(module, path))  # noqa: B023
    return fingerprint(found)


def _file_of(module: str) -> str | None:
    stem = f"{ROOT}/{module.replace('.', '/')}"
    return next(filter(os.path.isfile, (f"{stem}.py", f"{stem}/__init__.py")), None)


def _imports(module: str, path: str) -> list[str]:
    """Some of the names are a module's members, which `_file_of` then passes over."""
    with open(path, "rb") as file:
        pending: list[ast.AST] = [ast.parse(file.read(), path)]
    package = module.split(".") if path.endswith("__init__.py") else module.split(".")[:-1]
    names = [module.rpartition(".")[0]]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            origin = ".".join([*base, *filter(None, [node.module])])
            names += [origin, *(f"{origin}.{alias.name}" for alias in node.names if alias.name.islower())]
        elif not (isinstance(node, ast.If) and getattr(node.test, "id", None) == "TYPE_CHECKING"):
            pending += (child for block in _BLOCKS for child in getattr(node, block, ()))
    return [name for name in names if name.partition(".")[0] in PACKAGES]
