"""The fingerprint of our own code: of just the part that can run, starting from some modules.

Imports say which modules are loaded. Of each, all that acts as it is imported counts, and so does every function, class
and constant that counted code names. Names are matched by spelling, so a doubt makes a key wider and never narrower.
Only a name that is computed at run time cannot be seen: the module that holds it must be among the starting ones.

Statements are hashed as syntax trees, so comments, docstrings, layout and the version of Python change nothing.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import marshal
import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from modelkiln_runtime.collector import no_collections
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import file_sha256, read_sealed, write_sealed
from modelkiln_runtime.format.toolchain import tinygrad_files

ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
PACKAGES = ("stages", "modelkiln_runtime")  # a stage can import only these of our packages
STARTUP = ("stages.protocol.launch", "stages.process.boot")  # these start every stage's process
CROSS = "stages.emulate"  # only a cross-build calls the functions that import this
WINGS = ("stages.accelerate", CROSS, "modelkiln_runtime.fast")
_PLAIN_DECORATORS = {"dataclass", "contextmanager", "cache"}  # any other may register what it decorates
_PARSING = threading.Lock()


@dataclass(frozen=True)
class Code:
    fingerprint: str
    packages: tuple[str, ...]  # the third-party packages that the code imports

    def libraries(self, versions: Mapping[str, str], on_device: bool) -> dict[str, str]:
        """Returns those of `versions` that can change what this code makes. Python and NumPy always count.

        On a device NumPy only draws and carries arrays, and its patch releases keep both its streams and its pickles.
        """
        used = {name: version for name, version in versions.items() if name in ("python", "numpy", *self.packages)}
        if on_device and "numpy" in used:
            used["numpy"] = ".".join(used["numpy"].split(".")[:2])
        return used


def source_files(packages: Iterable[str] = PACKAGES, sha256: Callable[[str], str] = file_sha256) -> dict[str, str]:
    """The hash of each module's file as it is now, by its path below ROOT."""
    found = ((package, tinygrad_files(f"{ROOT}/{package}", sha256)) for package in packages)
    return {f"{package}/{name}": files[name] for package, files in found for name in files if name.endswith(".py")}


def module_name(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def reachable_code(files: Mapping[str, str], modules: Iterable[str], cross: bool) -> Code:
    """Fingerprints all of `modules`, and the code that they use among `files`, which come from `source_files`."""
    statements = reachable_statements(files, modules, cross)
    text = "".join(f"{module} {each.digest}\n" for module in sorted(statements) for each in statements[module])
    imported = {name.partition(".")[0] for found in statements.values() for each in found for name in each.imports}
    return Code(hashlib.sha256(text.encode()).hexdigest(), tuple(sorted(imported - {*PACKAGES})))


@dataclass(eq=False)
class Statement:
    """A statement at the top level of a module. Each name of an import counts as a statement of its own."""

    lines: range
    defines: str | None  # None where running it may do more than bind one name
    is_import: bool
    digest: str = ""
    names: set[str] = field(default_factory=set)  # the names that it may look up in its own module
    members: set[str] = field(default_factory=set)  # the names that it may look up in another module
    imports: set[str] = field(default_factory=set)  # the dotted names that it imports; some are not modules


def reachable_statements(files: Mapping[str, str], modules: Iterable[str], cross: bool) -> dict[str, list[Statement]]:
    """Returns the statements that `modules` can reach, by module and in the order of the source."""
    file_of, whole = {module_name(file): file for file in files}, set(modules)
    if unknown := whole - file_of.keys():
        raise KilnError(f"modelkiln has no module {min(unknown)}: install it again")
    loaded: dict[str, list[Statement]] = {}
    definitions: dict[str, list[tuple[str, Statement]]] = defaultdict(list)
    members: set[str] = set()
    reached: set[Statement] = set()
    pending: list[tuple[str, Statement]] = []

    def load(module: str) -> None:
        if module in loaded or module not in file_of:
            return
        loaded[module] = _statements(file_of[module], files[file_of[module]])
        load(module.rpartition(".")[0])
        for statement in loaded[module]:
            if statement.defines:
                definitions[statement.defines].append((module, statement))
            if not statement.defines or statement.defines in members or module in whole:
                pending.append((module, statement))
            for name in statement.imports if statement.is_import else ():
                load(name)

    for module in whole:
        load(module)
    while pending:
        module, statement = pending.pop()
        if statement in reached:
            continue
        reached.add(statement)
        members |= statement.members
        pending += (each for name in statement.members for each in definitions[name])
        pending += (each for name in statement.names for each in definitions[name] if each[0] == module)
        for name in statement.imports:
            if cross or not f"{name}.".startswith(f"{CROSS}."):
                load(name)
    return {module: [each for each in statements if each in reached] for module, statements in loaded.items()}


def syntax_tree(source: bytes, path: str) -> ast.Module:
    """Parses source code, safely in any thread.

    Python 3.11.7 counts the depth of all threads' trees in one place, and raises a SystemError if anyone else parses
    before a tree is finished. Only a collection can let them.
    """
    with _PARSING, no_collections():
        return ast.parse(source, path)


@functools.cache
def _statements(file: str, sha256: str) -> list[Statement]:
    with open(path := f"{ROOT}/{file}", "rb") as opened:
        source = opened.read()
    if hashlib.sha256(source).hexdigest() != sha256:
        raise KilnError(f"{path} was changed during the build: run it again")
    # Parsing is most of a key's cost, so the statements are kept beside the bytecode, for this source and this parser.
    kept, name = f"{importlib.util.cache_from_source(path)}.statements", f"{file} {sha256} {_parser()}"
    if body := read_sealed(kept, name):
        return [Statement(range(*lines), *others) for lines, *others in marshal.loads(body)]
    statements = _parsed(file, source, sha256)
    fields = (vars(each).values() for each in statements)
    with contextlib.suppress(OSError):
        write_sealed(kept, name, marshal.dumps([((lines.start, lines.stop), *others) for lines, *others in fields]))
    return statements


@functools.cache
def _parser() -> str:
    return file_sha256(__file__)


def _parsed(file: str, source: bytes, sha256: str) -> list[Statement]:
    path = f"{ROOT}/{file}"
    try:
        nodes = [node for node in syntax_tree(source, path).body if not _is_inert(node)]
    except SyntaxError as error:
        if module_name(file).startswith(WINGS):  # the probe meets the error, and switches that capability off
            return [Statement(range(0), None, False, sha256)]
        raise KilnError(f"{path}:{error.lineno}: {error.msg}") from None
    statements = []
    for node in (single for each in nodes for single in _one_name_each(each)):
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        lines = range(first, (node.end_lineno or node.lineno) + 1)
        statement = Statement(lines, _defined_name(node), isinstance(node, ast.Import | ast.ImportFrom))
        text = _spell(node, statement, file.split("/")[:-1])
        statement.digest = hashlib.sha256(text.encode()).hexdigest()
        statements.append(statement)
    return statements


def _is_inert(node: object) -> bool:
    """Whether the node is a docstring, or code that only a type checker reads."""
    if isinstance(node, ast.If):
        return getattr(node.test, "id", None) == "TYPE_CHECKING" and not node.orelse
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _one_name_each(node: ast.stmt) -> Iterator[ast.stmt]:
    if isinstance(node, ast.ImportFrom):
        yield from (ast.copy_location(ast.ImportFrom(node.module, [name], node.level), node) for name in node.names)
    else:
        yield node


def _defined_name(node: ast.stmt) -> str | None:
    match node:
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]) if "." not in alias.name:
            return None if getattr(node, "module", None) == "__future__" else alias.asname or alias.name
        case ast.FunctionDef(name=name, decorator_list=decorators) | ast.ClassDef(name=name, decorator_list=decorators):
            used = {ast.unparse(getattr(each, "func", each)).rpartition(".")[2] for each in decorators}
            return name if used <= _PLAIN_DECORATORS and not name.startswith("__") else None
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return None if any(isinstance(each, ast.Call) for each in ast.walk(node)) else name
    return None


def _spell(node: object, statement: Statement, package: list[str]) -> str:
    """Writes a tree out as every version of Python would, and notes in `statement` what it refers to."""
    if isinstance(node, list):
        return f"[{','.join([_spell(each, statement, package) for each in node if not _is_inert(each)])}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    match node:
        case ast.Name(id=name):
            statement.names.add(name)
            return name
        case ast.Attribute(attr=name):
            statement.members.add(name)
        case ast.Constant(value=value):
            if isinstance(value, str):  # a quoted annotation, or the name for a `getattr`
                statement.names.update(re.findall(r"\b[A-Z]\w*", value))
                statement.members.add(value)
            return ascii(value)
        case ast.JoinedStr(values=values):  # versions cut an f-string's plain text at different places
            parts = (
                ascii(each.value.encode("utf-8", "surrogatepass").hex())[1:-1]
                if isinstance(each, ast.Constant) and isinstance(each.value, str)
                else f"{{{_spell(each, statement, package)}}}"
                for each in values
            )
            return f"f({''.join(parts)})"
        case ast.Import(names=aliases):
            statement.imports.update(name for alias in aliases for name in _with_parents(alias.name))
        case ast.ImportFrom(module=module, names=aliases, level=level):
            origin = ".".join([*(package[: len(package) - level + 1] if level else []), *filter(None, [module])])
            statement.imports.update(_with_parents(origin), (f"{origin}.{alias.name}" for alias in aliases))
            if origin.partition(".")[0] in PACKAGES:
                statement.members.update(alias.name for alias in aliases)
    # A later version adds fields, which are empty in code that the earlier ones can run.
    fields = (f"{name}={_spell(value, statement, package)}" for name, value in ast.iter_fields(node) if value)
    return f"{type(node).__name__}({','.join(fields)})"


def _with_parents(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
