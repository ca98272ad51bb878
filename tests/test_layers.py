"""Which folder may import what."""

import ast
import sys

import pytest

from tests.support.kiln import ROOT, TINY

# In each package, a layer imports only those before it. The names of one line may import each other.
LAYERS = {
    "modelkiln_runtime": """errors; optional; lock; collector; files; comma; format; run; check; fast; thneed; loading;
        verify; __init__ __main__""",
    "stages": """__init__; protocol; process; onnx_io; capabilities; toolchain; synthetic; fetch; prepare;
        reference; metadata; compile; accelerate emulate; probe; validate; twin; diagnosis; footage; selftest;
        export forks; tune; split; release; tools""",
    "pipeline": """__init__; text; cache_folder; common_runs; deltas; digests; own_files; variables; registry; target;
        plan; state; cache; ssh; project; dead_outputs; execute; cluster; explain; display; releases; tasks; matrix;
        commands; cli; __main__""",
}
# What the pipeline needs of the stages besides their protocol. All of it needs only the standard library.
SHARED = ("stages.protocol", "stages.export.format", "stages.forks", "stages.onnx_io.onnx_wire")


def imports_of(path, root=ROOT):
    """The full name of all that a file imports, wherever it does."""
    package, names = path.relative_to(root).parts[:-1], set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            names |= {".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names}
    return names


def packages_of(path):
    return {name.partition(".")[0] for name in imports_of(path)} - sys.stdlib_module_names


def importers(folder, packages):
    return {str(path.relative_to(ROOT)) for path in (ROOT / folder).rglob("*.py") if packages_of(path) & packages}


def upward_imports(package, root=ROOT):
    ranks = {name: rank for rank, line in enumerate(LAYERS[package].split(";")) for name in line.split()}
    found = set()
    for path in (root / package).rglob("*.py"):
        own = path.relative_to(root / package).with_suffix("").parts[0]
        assert own in ranks, f"give {package}/{own} a place among the layers"
        if own == "capabilities":  # the way into the wings, which build on the core
            continue
        ours = (name for name in imports_of(path, root) if name.startswith(f"{package}."))
        if own == "capabilities":  # the way into the wings, which build on the core
            continue
        ours = (name for name in ours if not name.startswith("modelkiln_runtime.fast"))  # any layer may ask for it
        found |= {(own, name) for name in ours if ranks.get(name.split(".")[1], -1) > ranks[own]}
    return found


@pytest.mark.parametrize("package", LAYERS)
def test_a_layer_imports_only_earlier_ones(package):
    assert upward_imports(package) == set()


def test_only_the_table_of_capabilities_imports_a_wing():
    wings = ("stages.accelerate", "stages.emulate")
    core = [path for path in (ROOT / "stages").rglob("*.py") if not {"accelerate", "emulate"} & {*path.parts[-4:]}]
    users = [path.name for path in core if any(name.startswith(wings) for name in imports_of(path))]
    assert users == ["capabilities.py"]


def test_an_import_from_a_later_layer_is_found(tmp_path):
    (tmp_path / "pipeline/plan").mkdir(parents=True)
    (tmp_path / "pipeline/plan/step.py").write_text(
        "from pipeline import text\ndef f():\n    from ..cache import local"
    )
    assert upward_imports("pipeline", tmp_path) == {("plan", "pipeline.cache.local")}


def test_the_pipeline_knows_the_stages_by_their_protocol():
    used = {name for path in (ROOT / "pipeline").rglob("*.py") for name in imports_of(path)}
    assert {name for name in used if name.startswith("stages.") and not name.startswith(SHARED)} == set()


def test_the_protocol_needs_only_the_standard_library(kiln):
    modules = [f"stages.protocol.{path.stem}" for path in (ROOT / "stages/protocol").glob("[!_]*.py")]
    script = f"import sys; before = {{*sys.modules}}; import {', '.join(modules)}; print(*sys.modules.keys() - before)"
    loaded = {name.partition(".")[0] for name in kiln.python(script).split()}
    assert loaded - sys.stdlib_module_names == {"stages", "modelkiln_runtime"}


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
    assert set().union(*map(packages_of, files)) <= {"modelkiln_runtime", "numpy", "tinygrad", "zstandard"}


def test_a_build_loads_no_heavy_library_into_the_pipeline(kiln):
    script = "import sys; from pipeline.cli import main; assert main([]) == 0; print(*sys.modules)"
    loaded = set(kiln.registry({"m": TINY}).python(script).splitlines()[-1].split())
    assert "doit" in loaded
    assert not loaded & {"tinygrad", "onnx", "onnxruntime", "numpy"}
