"""A key holds all that can change an output, and nothing else. Both directions, through the real command."""

import ast
import importlib.metadata
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from modelkiln_runtime.files import locked
from pipeline.project import Project
from pipeline.registry.load import load
from pipeline.state.code import modules_of
from pipeline.target.toolchain import LIBRARIES
from pipeline.variables import Variables
from stages.protocol.code import STARTUP, module_name, reachable_code, reachable_statements, source_files
from stages.protocol.launch import package_folder
from tests.support.devices import needs_mesa
from tests.support.exporting import echo_entry
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.kiln import ROOT, Kiln
from tests.support.processes import wait_until
from tests.support.rebuilding import artifact, how, is_relinked
from tests.support.small_onnx import write_dense

pytestmark = pytest.mark.slow

PROBE, COMPILE = "probe:m", "compile:m:network"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    kiln = Kiln(folder / "project", folder / "cache").probed().registry({"m": {"onnx": "m.onnx"}})
    write_dense(kiln.folder / "m.onnx")
    kiln.run()
    return kiln


@pytest.fixture
def built(original, cold_kiln, tmp_path):
    """With its own copy of the cache and of modelkiln."""
    shutil.copytree(original.folder, cold_kiln.folder, dirs_exist_ok=True)
    shutil.copytree(original.cache, cold_kiln.cache)
    cold_kiln.own_code(tmp_path / "code")
    return cold_kiln


def edit(kiln, *patterns):
    """Adds a statement that runs whenever the module is imported."""
    for pattern in patterns:
        paths = list(kiln.code.glob(pattern))
        assert paths, pattern
        for path in paths:
            path.write_text(path.read_text() + "\nassert True\n")


def pretend(kiln, **versions):
    """These are found before the installed versions."""
    for name, version in versions.items():
        (folder := kiln.code / f"{name}-0.dist-info").mkdir(exist_ok=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def relinks_new_weights(kiln):
    write_dense(kiln.folder / "m.onnx", seed=1)
    assert COMPILE in kiln.run("compile").built
    return is_relinked(kiln, "m")


def test_comments_docstrings_and_layout_change_nothing(built):
    for path in built.code.rglob("*.py"):
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
                node.body[0].value.value = "Reworded."
        path.write_text(f"# A comment.\n{ast.unparse(tree)}\n")
    assert built.run().ran == set()
    assert relinks_new_weights(built)


def test_code_for_cross_building_drawing_or_fetching_is_in_no_native_compile(built):
    edit(built, "stages/emulate/*.py", "stages/tools/**/*.py", "stages/fetch/*.py", "pipeline/**/*.py")
    sniffing = built.code / "stages/onnx_io/sniffing.py"
    sniffing.write_text(sniffing.read_text().replace("is an HTML page", "is a web page"))
    assert built.run().ran == {"fetch:m:network"}
    assert relinks_new_weights(built)


@needs_mesa
def test_code_for_cross_building_is_in_a_cross_compile(built):
    crossing = ("target=qcom", "cross=true", "compile")
    built.run(*crossing)
    edit(built, "stages/emulate/emulator.py")
    assert built.run(*crossing).built == {PROBE, COMPILE}
    assert how(built, "m", target="qcom").endswith("took 0 from the cache")


def test_the_optimiser_shapes_kernels_but_not_what_a_compiler_makes_of_a_source(built):
    binaries = os.listdir(built.cache / "binaries")
    edit(built, "stages/accelerate/kernels/cpu/vector_source.py")
    assert built.run().ran == {PROBE, COMPILE, "validate:m:twin"}
    assert how(built, "m").endswith("took 0 from the cache")
    assert binaries and sorted(os.listdir(built.cache / "binaries")) == sorted(binaries)


def test_an_optimised_warp_and_a_plain_one_never_stand_for_each_other(lone_kiln):
    models, warp = {"m": echo_entry(lone_kiln, "split", [], cameras=["128x64"])}, "compile:m:warp_128x64"
    files = set()
    for optimize in (True, False):
        assert warp in lone_kiln.registry(models, targets={"cpu": {"optimize": optimize}}).run(warp).built
        files.add(artifact(lone_kiln, "m", "warp_128x64"))
    assert len(files) == 2


def test_the_onnx_runner_shapes_templates_but_not_kernels(built):
    edit(built, "stages/compile/runner.py")
    assert COMPILE in built.run().built
    assert how(built, "m").startswith("lowered 0 kernels")


@pytest.mark.parametrize("module", ["toolchain/device", "process/tinygrad_settings", "protocol/launch"])
def test_setting_tinygrad_up_shapes_all_that_is_kept(built, module):
    before = {kind: len(os.listdir(built.cache / kind)) for kind in ("binaries", "kernels", "templates")}
    edit(built, f"stages/{module}.py")
    assert COMPILE in built.run().built
    assert {kind: len(os.listdir(built.cache / kind)) / 2 for kind in before} == before


def test_a_release_of_onnxruntime_or_a_patch_of_numpy_recompiles_nothing(built):
    numpy = ".".join(importlib.metadata.version("numpy").split(".")[:2]) + ".99"
    pretend(built, numpy=numpy, onnxruntime="99.0.0")
    ran = built.run().ran
    assert "reference:m:network" in ran and not {COMPILE, "selftest:m:network"} & ran
    libraries = built.manifest("m")["toolchain"]["libraries"]
    assert (libraries["numpy"], libraries["onnxruntime"]) == (numpy, "99.0.0") and "onnx" in libraries
    assert relinks_new_weights(built)


def test_a_release_of_a_library_repeats_the_steps_that_use_it(built):
    for library in ("onnx", "onnx_ir"):
        pretend(built, **{library: "99.0.0"})
        assert built.run("compile").built == {"metadata:m:network", "prepare:m:network"}  # which give the same files
    pretend(built, numpy="99.0.0")
    assert COMPILE in built.run("compile").built
    assert not is_relinked(built, "m")


def with_a_fork(kiln, folder, *addition, output="y"):
    """Returns a file of the target's tinygrad."""
    write_dense(kiln.folder / "m.onnx", output=output)
    target = {"tinygrad": str(vendor_tinygrad(folder, *addition)), "env": {"GATE": str(kiln.folder / "gate")}}
    kiln.registry({"m": {"onnx": "m.onnx"}}, targets={"cpu": target})
    return folder / "tinygrad/__init__.py"


def is_awaited(lock):
    return re.search(rf"-> FLOCK.*:{lock.stat().st_ino} ", Path("/proc/locks").read_text())


HALVING = """
from tinygrad.nn.onnx import OnnxRunner as _Runner
_call = _Runner.__call__
_Runner.__call__ = lambda self, *args: {name: value / 2 for name, value in _call(self, *args).items()}
"""


def test_a_tinygrad_edited_while_a_build_waits_leaves_nothing_under_the_old_key(cold_kiln, tmp_path):
    kiln, file = cold_kiln, with_a_fork(cold_kiln, tmp_path / "fork", "")
    kiln.run("compile")
    good, text = artifact(kiln, "m"), file.read_text()
    locks = [kiln.cache / "locks" / name for name in os.listdir(kiln.cache / "steps")]
    lock = max(locks, key=lambda lock: (kiln.cache / "steps" / lock.name).stat().st_mtime_ns)  # the compile's
    kiln.run("clean", "compile")
    for kind in ("steps", "templates"):
        shutil.rmtree(kiln.cache / kind)
    with locked(lock):
        build = kiln.start("compile")
        wait_until(lambda: is_awaited(lock))
        file.write_text(text + HALVING)
    assert "tinygrad was changed" in build.communicate()[0]
    file.write_text(text)
    kiln.run("compile")
    assert artifact(kiln, "m") == good


@pytest.mark.parametrize("file", ["onnx/__init__.py", "ziglang/zig"])
def test_nothing_runs_with_a_library_or_a_compiler_that_was_upgraded_while_the_build_waited(built, tmp_path, file):
    package, _, name = file.partition("/")
    real, copy = Path(package_folder(package)), tmp_path / "site" / package
    copy.mkdir(parents=True)
    for each in real.iterdir():
        (copy / each.name).symlink_to(each)
    built.run("clean", "compile")
    for kind in ("steps", "templates"):
        shutil.rmtree(built.cache / kind)
    with locked(lock := built.folder / "artifacts/cpu/.lock"):
        build = built.start("compile", PYTHONPATH=f"{built.code}:{copy.parent}")
        wait_until(lambda: is_awaited(lock))
        (copy / name).unlink()
        (copy / name).write_text("another version")
    assert f"{file} was changed since the build began" in " ".join(build.communicate()[0].split())
    assert not (built.cache / "steps").exists() and not (built.cache / "templates").exists()


def test_an_edit_that_is_undone_before_the_step_ends_is_noticed(cold_kiln, tmp_path):
    kiln, file = cold_kiln, with_a_fork(cold_kiln, tmp_path / "fork", output="waits")
    with kiln.start("compile") as build:
        wait_until((kiln.folder / "gate.reached").exists)
        text = file.read_text()
        for content in (text + HALVING, text):
            file.write_text(content)
        (kiln.folder / "gate").touch()
        assert "was changed while it was in use" in " ".join(build.communicate()[0].split())
    assert not (kiln.cache / "templates").exists()
    assert COMPILE in kiln.run("compile").built


TRACER = """
import atexit, os, sys
called = set()
__file__ = ROOT + "tests/support/short_probe/sitecustomize.py"
exec(open(__file__).read())
os.register_at_fork(after_in_child=lambda: sys.settrace(lambda frame, *_: called.add(frame.f_code)))

@atexit.register
def report():
    for code in list(called):
        if code.co_name != "<module>" and code.co_flags & 1 and code.co_filename.startswith(ROOT):  # functions only
            print("called", code.co_filename[len(ROOT):], code.co_firstlineno, code.co_name)
"""


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """Each step of a model with all kinds of unit, and the functions of ours that its process really called."""
    folder = tmp_path_factory.mktemp("traced")
    kiln = Kiln(folder / "project", folder / "cache")
    kiln.write("site/sitecustomize.py", f"ROOT = {f'{ROOT}/'!r}\n{TRACER}")
    entry = echo_entry(kiln, "split", ["starpilot"], cameras=["64x48"], behavior_version="v15", fused=True)
    kiln.registry({"m": entry}).run(PYTHONPATH=f"{ROOT}{os.pathsep}{kiln.folder / 'site'}")
    steps = [step for step in Project(load(kiln.folder), Variables()).plan.steps.values() if not step.on_request]
    logs = (kiln.log(step.name).read_text() for step in steps)
    return [(step, re.findall(r"^called (\S+) (\d+) (\S+)", log, re.M)) for step, log in zip(steps, logs, strict=True)]


def uncovered(calls, modules):
    found = reachable_statements(source_files(), modules, cross=False)
    return [
        f"{file}: {name}"
        for file, line, name in calls
        if file.startswith(("stages/", "modelkiln_runtime/"))
        and not any(int(line) in each.lines for each in found.get(module_name(file), ()))
    ]


def test_every_function_that_a_step_calls_is_in_its_key(traced):
    for step, calls in traced:
        assert calls and not uncovered(calls, modules_of(step)), step.name
        assert uncovered(calls, STARTUP), "a key without the stage's own module went unnoticed"


def test_every_library_that_a_step_uses_is_one_whose_version_is_known(kiln):
    exports = ["starpilot", "iq_egpu", "iq_warp", "dmonitoring", "thneed"]
    kiln.registry({"m": {"onnx": {"synthetic": "split"}, "fused": True, "exports": exports}}, cameras=["64x48"])
    steps = Project(load(kiln.folder), Variables()).plan.steps.values()
    files, stages = source_files(), {tuple(modules_of(step)) for step in steps}
    used = {name for modules in stages for name in reachable_code(files, modules, cross=True).packages}
    # tinygrad has a fingerprint; the others decode what a hash pins, or replay a file in order to check it.
    exempt = {"tinygrad", "google", "requests", "urllib3", "zstandard", "pyopencl"}
    assert used - sys.stdlib_module_names - exempt == set(LIBRARIES)
