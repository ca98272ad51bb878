"""How DEV is read and completed, and which compilers a key names."""

import sys
import sysconfig
from pathlib import Path

import pytest
from tinygrad.helpers import Target as TinygradTarget

from modelkiln_runtime.format import records
from modelkiln_runtime.format.devices import Dev
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run import host
from pipeline.project import Project
from pipeline.registry.load import load
from pipeline.registry.schema import TargetEntry
from pipeline.target import environment
from pipeline.target.target import Target
from pipeline.variables import Variables
from stages.protocol.params import Uses
from tests.runtime.format.test_tinygrad_tree import sketch
from tests.support.devices import needs_opencl
from tests.support.kiln import TINY

LIBRARIES = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "")
LLVM_19, LLVM_15 = LIBRARIES / "libLLVM.so.19.1", LIBRARIES / "libLLVM-15.so.1"


@pytest.mark.parametrize(
    "text", ["CPU", "cuda", "USB+AMD:LLVM;QCOM:IR3:a630,IMAGE_PITCH_ALIGNMENT=64", "PCI:1+AMD::gfx1200", "CPU:llvm"]
)
def test_dev_is_read_and_written_as_tinygrad_does(text):
    theirs, dev = [TinygradTarget.parse(entry) for entry in text.split(";")], Dev.parse(text)
    assert [(spec.name, spec.renderer, spec.arch) for spec in dev.specs] == [
        (each.device, each.renderer, each.arch) for each in theirs
    ]
    assert str(dev) == ";".join(map(repr, theirs))


@pytest.mark.parametrize(
    ("dev", "machine", "completed"),
    [
        ("CPU", "x86_64", "CPU:CLANG:x86_64,x86-64-v3"),
        ("CPU:LLVM", "arm64", "CPU:LLVM:arm64,generic"),
        ("CUDA", "arm64", "CUDA;CPU:CLANG:arm64,generic"),
        ("CUDA;CPU:LLVM", "arm64", "CUDA;CPU:LLVM:arm64,generic"),
    ],
)
def test_the_processor_is_never_left_for_tinygrad_to_guess(dev, machine, completed):
    target = Target("t", TargetEntry(env={"DEV": dev}, warp_device="CPU"), machine=machine)
    assert environment.settings(target)["DEV"] == completed


@pytest.mark.slow
@pytest.mark.skipif(not (LLVM_19.exists() and LLVM_15.exists()), reason="needs libLLVM 15 and 19")
def test_another_libllvm_makes_a_compile_stale(kiln, tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE", str(kiln.cache))
    library = tmp_path / "libLLVM.so"
    library.symlink_to(LLVM_19)
    kiln.registry({"m": TINY}, targets={"cpu": {"env": {"DEV": "CPU:LLVM", "LLVM_PATH": str(library)}}})
    kiln.run("compile")
    assert "LLVMCompiler 19.1." in kiln.receipt("compile:m:network")["key"]["toolchain"]["compiler"]
    with Project(load(kiln.folder), Variables()) as project:
        assert project.toolchains[Uses.DEVICE] and not project.toolchains.upgraded()
        library.unlink()
        library.symlink_to(LLVM_15)
        assert project.toolchains.upgraded() == str(library)
    assert "libLLVM-15" in kiln.run("why", "compile:m:network").output


@pytest.mark.slow
@needs_opencl
def test_the_key_names_the_warp_devices_compiler_too(kiln):
    kiln.registry({"m": TINY}, targets={"cpu": {"warp_device": "CL"}}).run("compile")
    toolchain = kiln.receipt("compile:m:network")["key"]["toolchain"]
    assert toolchain["compiler"].startswith("OpenCL ")
    assert toolchain["arch"] == environment.cpu_arch(Target("cpu", TargetEntry(env={"DEV": "CPU"})))


OPTIONAL = {"engine/realize.py": 'if getenv("HCQ2"): pass', "runtime/support/hcq2.py": ""}  # as in 0.14.0
ALWAYS = {"runtime/support/hcq2.py": ""}
OWN_SETTING = ALWAYS | {"helpers.py": 'HCQ_RUNTIME_DEV = _DEV("HCQ_RUNTIME_DEV", "CPU:LLVM")'}


@pytest.mark.parametrize(
    ("files", "env", "dev", "runner"),
    [
        (OPTIONAL, {}, "QCOM", None),
        (OPTIONAL, {"HCQ2": 1}, "QCOM;CPU:CLANG:arm64,generic", "CPU"),
        (ALWAYS, {}, "QCOM;CPU:CLANG:arm64,generic", "CPU"),
        (ALWAYS, {"HCQ_RUNTIME_DEV": "PYTHON"}, "QCOM", "PYTHON"),
        (OWN_SETTING, {}, "QCOM;CPU:CLANG:arm64,generic", "CPU:CLANG:arm64,generic"),
        (OWN_SETTING, {"HCQ_RUNTIME_DEV": "CPU:LLVM"}, "QCOM;CPU:LLVM:arm64,generic", "CPU:LLVM:arm64,generic"),
    ],
)
def test_a_gpus_host_code_is_built_for_a_stated_baseline(tmp_path, files, env, dev, runner):
    tree = sketch(tmp_path, files)
    target = Target("t", TargetEntry(env={"DEV": "QCOM"} | env, tinygrad=str(tmp_path)), machine="arm64")
    told = tree.settings(environment.settings(target))
    assert (told["DEV"], told.get("HCQ_RUNTIME_DEV")) == (dev, runner)


@needs_opencl
def test_a_gpus_toolchain_names_the_processor_and_compiler_of_its_host_code(kiln, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE", str(kiln.cache))
    kiln.registry({"m": TINY}, targets={"cpu": {"env": {"DEV": "CL", "HCQ2": 1}}})
    with Project(load(kiln.folder), Variables()) as project:
        tools = records.decode(Toolchain, project.toolchains[Uses.DEVICE])
    assert tools.processor == f"{host.machine()},{environment.BASELINES[host.machine()]}"
    assert tools.compiler.endswith(host.clang_version())


def test_a_targets_env_reaches_only_the_steps_whose_keys_hold_it(kiln):
    def launches(**target):
        project = Project(load(kiln.registry({}, targets={"cpu": target}).folder), Variables())
        return {uses: project.launch(uses) for uses in Uses}

    found = launches(env={"OPENBLAS_NUM_THREADS": 7})
    assert [uses for uses in Uses if dict(found[uses].env)["OPENBLAS_NUM_THREADS"] == "7"] == [Uses.DEVICE]
    assert len({*launches(env={"FLOAT16": 1}).values()}) == 1  # so one server runs them all


def test_what_a_targets_own_python_gets_in_every_step_is_in_their_keys(kiln, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE", str(kiln.cache))
    kiln.write("python", f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (kiln.folder / "python").chmod(0o755)

    def keyed(**env):
        kiln.registry({}, targets={"cpu": {"python": "./python", "env": env}})
        with Project(load(kiln.folder), Variables()) as project:
            assert env.items() <= dict(project.launch(Uses.TINYGRAD).env).items()
            return project.toolchains[Uses.TINYGRAD]

    assert keyed(OMP_NUM_THREADS="1") == keyed(OMP_NUM_THREADS="1", FLOAT16="1") != keyed(OMP_NUM_THREADS="2")
