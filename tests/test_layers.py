"""Which package may import what."""

import ast
import sys

import pytest

from tests.support.kiln import ROOT, TINY


def imports_of(path):
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def importers(folder, packages):
    return {str(path.relative_to(ROOT)) for path in (ROOT / folder).rglob("*.py") if imports_of(path) & packages}


@pytest.mark.parametrize(
    ("folder", "banned"),
    [
        ("pipeline", {"tinygrad", "onnx", "onnxruntime", "numpy"}),
        ("stages", {"doit", "pipeline"}),
        ("stages/reference", {"tinygrad"}),
    ],
)
def test_a_folder_keeps_clear_of(folder, banned):
    assert importers(folder, banned) == set()


def test_only_one_folder_imports_doit():
    assert {path.rpartition("/")[0] for path in importers("pipeline", {"doit"})} == {"pipeline/tasks"}


def test_the_runtime_needs_only_numpy_and_tinygrad():
    files = [path for path in (ROOT / "modelkiln_runtime").rglob("*.py") if "thneed" not in path.name]
    assert set().union(*map(imports_of, files)) <= {"numpy", "tinygrad", "zstandard"}


def test_a_build_loads_no_heavy_library_into_the_pipeline(kiln):
    script = "import sys; from pipeline.cli import main; assert main([]) == 0; print(*sys.modules)"
    loaded = set(kiln.registry({"m": TINY}).python(script).splitlines()[-1].split())
    assert "doit" in loaded
    assert not loaded & {"tinygrad", "onnx", "onnxruntime", "numpy"}
