"""The module that defines the target tinygrad's OnnxRunner, wherever that tinygrad keeps it."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

import tinygrad

from ..errors import KilnError
from ..format.tinygrad_tree import OUTSIDE_READER, Tree


def _import(tree: Tree) -> Any:
    if problem := tree.build_problem:
        raise KilnError(problem)
    if tree.reader != OUTSIDE_READER:
        return importlib.import_module("tinygrad." + tree.reader.removesuffix(".py").replace("/", "."))
    # By its path, since `extra` is no part of the package and may be any other project's name too.
    spec = importlib.util.spec_from_file_location("tinygrad_extra_onnx", tree.package / tree.reader)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


onnx = _import(Tree(Path(tinygrad.__file__).parent))
