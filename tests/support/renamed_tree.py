"""A tinygrad that nobody has seen: a copy of the installed one, in which every private module and name is renamed.

The rule is that whatever tinygrad defines in a module, in a class or on an object gets a suffix, unless it is in
public_names.py. Settings, parameters and the generated bindings to C keep their names. So does an attribute that
Python's own types have too, such as `name`, since the source does not say whose attribute is meant.

`python -m tests.support.renamed_tree FOLDER` writes one. Only its CPU and CL devices are known to work.
"""

import ast
import builtins
import collections
import ctypes
import enum
import functools
import importlib.util
import io
import pathlib
import re
import sys
import threading
from pathlib import Path

from tests.support import public_names

SUFFIX = "_q"
_PYTHON_TYPES = (str, bytes, int, float, list, dict, set, memoryview, slice, property, collections.deque)
_LIBRARY_TYPES = (pathlib.Path, io.FileIO, threading.Thread, re.Match, enum.Enum, functools.partial, ctypes.Array)
PYTHONS_OWN = {name for kind in (builtins, *_PYTHON_TYPES, *_LIBRARY_TYPES) for name in dir(kind)}
PYTHONS_OWN |= {"Process", "_Popen", "name", "value", "contents", "func", "args", "put", "execute", "cursor", "commit"}
_BINDINGS = "runtime/support/c.py"  # the generated bindings are written in terms of this file

# Every module of the copy imports these in place of Python's, for the names that tinygrad computes as it runs.
_LOOKUPS = f"""
import builtins, dataclasses
def original(name): return name.removesuffix({SUFFIX!r})
def _on(owner, name): return name + {SUFFIX!r} if name in RENAMED and not builtins.hasattr(owner, name) else name
def getattr(owner, name, *default): return builtins.getattr(owner, _on(owner, name), *default)
def hasattr(owner, name): return builtins.hasattr(owner, _on(owner, name))
def _fields(values): return {{name + {SUFFIX!r} * (name in RENAMED): value for name, value in values.items()}}
def replace(record, /, **values): return dataclasses.replace(record, **_fields(values))
def dataclass(kind=None, **options):
  if kind is None: return lambda kind: dataclass(kind, **options)
  is_generated = "__init__" not in vars(kind)
  init = (kind := dataclasses.dataclass(kind, **options)).__init__
  if is_generated: kind.__init__ = lambda self, *first, **values: init(self, *first, **_fields(values))
  return kind
"""
# A field of a C structure may be spelled like a private name.
_STRUCT_FIELDS = """
from tinygrad.lookups import original
Struct.__getattr__ = lambda self, name: ctypes.Structure.__getattribute__(self, original(name))
Struct.__setattr__ = lambda self, name, value: ctypes.Structure.__setattr__(self, original(name), value)
"""
# Where tinygrad spells the name of a module, a class or an enum's member in a string.
_SPELLED = {
    "device.py": {
        '/"runtime")': f'/"runtime{SUFFIX}")',
        'x.stem[len("ops_"):]': f'x.stem[len("ops_"):-{len(SUFFIX)}]',
        ".runtime.ops_{x}": f".runtime{SUFFIX}.ops_{{x}}{SUFFIX}",
        'x + "device"': f'x + "device{SUFFIX}"',
    },
    "nn/onnx.py": {"self.name.lower()": "original(self.name).lower()"},
}


def _installed():
    return Path(importlib.util.find_spec("tinygrad").origin).parent


def _is_generated(file):
    return file.startswith("runtime/autogen/")


def _sources():
    package = _installed()
    files = {path.relative_to(package).as_posix(): path for path in package.rglob("*.py")}
    return {file: path for file, path in files.items() if not file.startswith(("viz/", "llm/"))}


def _dotted(file):
    return f"tinygrad/{file}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")


@functools.cache
def modules():
    """The names of all the installed tinygrad's modules."""
    return frozenset(map(_dotted, _sources()))


def _defined_in(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                yield from (
                    each.id
                    for each in ast.walk(target)
                    if isinstance(getattr(each, "ctx", 0), ast.Store) and isinstance(each, ast.Name)
                )
        elif isinstance(node, ast.If | ast.Try):
            yield from _defined_in([*node.body, *node.orelse])


def _defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef):
            yield from _defined_in(node.body)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


@functools.cache
def private_names():
    """All that the rule renames, apart from modules."""
    written = {file: path for file, path in _sources().items() if not _is_generated(file)}
    found = {file: set(_defined(ast.parse(path.read_bytes()))) for file, path in written.items()}
    names = set().union(*found.values()) - found[_BINDINGS] - public_names.NAMES - PYTHONS_OWN
    return frozenset(name for name in names if not re.fullmatch(r"_|__\w+__|_[^_]\w*_", name))


def _module(dotted):
    """The new name of a module. The bindings move with their folder, and keep their own names."""
    parts = dotted.split(".")
    is_kept = [".".join(parts[: at + 1]) in public_names.MODULES or "autogen" in parts[:at] for at in range(len(parts))]
    return ".".join(part if kept else part + SUFFIX for part, kept in zip(parts, is_kept, strict=True))


class _Renamer(ast.NodeTransformer):
    def __init__(self, file, modules):
        self._file, self._modules = file, modules
        self._foreign = set()  # what the file imports from elsewhere, whose attributes are not tinygrad's
        self._local = frozenset()

    def _attribute(self, name):
        return name + SUFFIX if name in private_names() else name

    def _variable(self, name):
        return name if name in self._local or name in self._foreign else self._attribute(name)

    def visit_Import(self, node):
        for alias in node.names:
            if alias.name.startswith("tinygrad"):
                alias.name = _module(alias.name)
            if not alias.name.startswith("tinygrad") or "autogen" in alias.name:
                self._foreign.add(alias.asname or alias.name.partition(".")[0])
        return node

    def visit_ImportFrom(self, node):
        origin = node.module or ""
        is_foreign = not origin.startswith("tinygrad") or "autogen" in origin
        for alias in node.names:
            bound = alias.asname or alias.name
            if is_foreign:
                self._foreign.add(bound)
            elif alias.name != "*":
                dotted = f"{origin}.{alias.name}"
                alias.name = (
                    _module(dotted).rpartition(".")[2] if dotted in self._modules else self._attribute(alias.name)
                )
                alias.asname = self._variable(bound)
        node.module = _module(origin) if origin.startswith("tinygrad") else node.module
        if origin == "dataclasses":
            return [node, *ast.parse("from tinygrad.lookups import dataclass, replace").body]
        return node

    def visit_Name(self, node):
        node.id = self._variable(node.id)
        return node

    def visit_Attribute(self, node):
        root = node.value
        while isinstance(root, ast.Attribute):
            root = root.value
        if getattr(root, "id", None) not in self._foreign - self._local:
            node.attr = self._attribute(node.attr)
        self.generic_visit(node)
        if node.attr == "__name__" and isinstance(node.ctx, ast.Load):
            return ast.Call(ast.Name("original"), [node], [])
        return node

    def visit_ClassDef(self, node):
        node.name = self._variable(node.name)
        for each in node.body:
            if isinstance(each, ast.Assign) and getattr(each.targets[0], "id", None) == "__slots__":
                for slot in each.value.elts:
                    slot.value = self._attribute(slot.value)
        return self.generic_visit(node)

    def visit_FunctionDef(self, node):
        node.decorator_list = [self.visit(each) for each in node.decorator_list]
        node.name, node.returns = self._variable(node.name), node.returns and self.visit(node.returns)
        with_locals = self._inside(node, {each.name for each in node.body if isinstance(each, ast.FunctionDef)})
        node.body = with_locals(ast.Module(node.body, [])).body
        return node

    def visit_Lambda(self, node):
        node.body = self._inside(node, set())(node.body)
        return node

    def _inside(self, function, nested):
        """Gives a `visit` that leaves the function's parameters and its nested functions alone."""
        arguments = self.visit(function.args)
        every = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, arguments.vararg, arguments.kwarg]

        def visit(node):
            outer = self._local
            self._local = outer | nested | {each.arg for each in every if each}
            node, self._local = self.visit(node), outer
            return node

        return visit

    def visit_Global(self, node):
        node.names = list(map(self._variable, node.names))
        return node

    visit_Nonlocal = visit_Global

    def visit_ExceptHandler(self, node):
        node.name = node.name and self._variable(node.name)
        return self.generic_visit(node)

    visit_MatchAs = visit_MatchStar = visit_ExceptHandler

    def visit_MatchClass(self, node):
        node.kwd_attrs = list(map(self._attribute, node.kwd_attrs))
        return self.generic_visit(node)

    def visit_Constant(self, node):
        if isinstance(node.value, str) and node.value in self._modules:
            node.value = _module(node.value)
        elif isinstance(node.value, str) and self._file == "uop/upat.py":  # it writes Python source
            node.value = re.sub(r"(?<=\.)\w+", lambda found: self._attribute(found[0]), node.value)
        return node


def _renamed_source(file, source, modules):
    if _is_generated(file) or file == _BINDINGS:  # only their imports change
        source = re.sub(r"(?m)^from tinygrad\S* import .*", lambda line: _keeping_names(line[0], modules), source)
        source += _STRUCT_FIELDS if file == _BINDINGS else ""
        return source.replace("tinygrad.runtime.autogen", _module("tinygrad.runtime.autogen"))
    for old, new in _SPELLED.get(file, {}).items():
        assert old in source, f"tinygrad's {file} no longer holds {old}"
        source = source.replace(old, new)
    tree = _Renamer(file, modules).visit(ast.parse(source))
    first = max((at + 1 for at, node in enumerate(tree.body) if getattr(node, "module", "") == "__future__"), default=0)
    tree.body[first:first] = ast.parse("from tinygrad.lookups import getattr, hasattr, original").body
    return ast.unparse(ast.fix_missing_locations(tree))


def _keeping_names(line, modules):
    """An import from the renamed tree, under the names that the file already uses."""
    (node,) = ast.parse(line).body
    bound = [alias.asname or alias.name for alias in node.names]
    node = _Renamer("", modules).visit(node)
    for alias, name in zip(node.names, bound, strict=True):
        alias.asname = None if name == "*" else name
    return ast.unparse(node)


def renamed(folder):
    """Writes the package into `folder`, and returns that."""
    known = modules()
    for file, path in _sources().items():
        module = _module(_dotted(file)).replace(".", "/")
        copy = folder / (f"{module}/__init__.py" if path.stem == "__init__" else f"{module}.py")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(_renamed_source(file, path.read_text(), known))
    (folder / "tinygrad/lookups.py").write_text(f"RENAMED = set({sorted(private_names())})\n{_LOOKUPS}")
    return folder


if __name__ == "__main__":
    renamed(Path(sys.argv[1]))
