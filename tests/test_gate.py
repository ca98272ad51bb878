"""What a cross-build must pass on its device. A build for this machine's own processor can meet its device at once."""

import hashlib
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from modelkiln_runtime import cases, host
from pipeline.environment import BASELINES
from tests.emulators import arm64_python, needs_opencl, needs_qemu
from tests.kiln import ROOT, TINY, Kiln

HERE = {"extends": "cpu", "cross": True, "arch": f"{host.machine()},{BASELINES[host.machine()]}"}
LOAD = """
    import sys, modelkiln_runtime
    for options in ({}, {"allow_unverified": True}):
        try:
            print(modelkiln_runtime.load(sys.argv[1], **options).name)
        except modelkiln_runtime.ReleaseError as error:
            print(error)
"""
# The twin is made from a kernel's source, so it cannot see what the target's compiler did to it.
MISCOMPILE = """
    import pickle, sys
    from tinygrad import Device
    from tinygrad.uop import Ops
    from modelkiln_runtime import fitness
    fitness._open("CPU")
    pickled = open(sys.argv[1], "rb").read()
    jit = pickle.loads(pickled)
    *others, call = jit.captured.linear.src
    *parts, source, binary = call.src[0].src
    wrong = binary.replace(arg=Device["CPU"].compiler.compile(source.arg.replace("+(val", "-(val")))
    call = call.replace(src=(call.src[0].replace(src=(*parts, source, wrong)), *call.src[1:]))
    jit.captured._linear = jit.captured.linear.replace(src=(*others, call))
    pickle.dump(jit, open(sys.argv[1], "wb"))
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory, shared_cache):
    kiln = Kiln(tmp_path_factory.mktemp("gate"), shared_cache)
    kiln.registry({"m": TINY}, target="here", targets={"here": HERE}).run()
    return kiln.release("m", "here")


@pytest.fixture
def release(built, tmp_path):
    return Path(shutil.copytree(built, tmp_path / "copied"))


def edit_manifest(release, change):
    manifest = json.loads((release / "manifest.json").read_text())
    change(manifest)
    (release / "manifest.json").write_text(json.dumps(manifest))


def vouch_for(release, name):
    data = (release / name).read_bytes()
    entry = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    edit_manifest(release, lambda manifest: manifest["files"][name].update(entry))


def test_a_cross_build_loads_only_after_verify_and_only_the_bytes_that_passed(kiln, release):
    refusal, allowed = kiln.python(LOAD, release).splitlines()
    assert "has not passed on its hardware" in refusal
    assert allowed == "m"

    assert "parity and selftests" in kiln.run("verify", release).output
    assert json.loads((release / "measurements.json").read_text())["on_device"]["network"]["step_ms"] > 0
    assert kiln.python(LOAD, release).splitlines() == ["m", "m"]

    kiln.python(MISCOMPILE, release / "network_tinygrad.pkl", DEV="CPU")
    vouch_for(release, "network_tinygrad.pkl")
    assert "has not passed on its hardware" in kiln.python(LOAD, release)
    assert "network fails on this device: parity" in kiln.fail("verify", release).output
    assert json.loads((release / "measurements.json").read_text())["on_device"] == {}


def test_the_step_time_limit_is_held_on_the_device(kiln, release):
    path = release / "reference/network.npz"
    with path.open("rb") as file:
        known, _ = cases.read(file)
    cases.write(path, known, limit_ms=1e-6)
    vouch_for(release, "reference/network.npz")
    assert "the model's limit is 1e-06" in kiln.fail("verify", release).output


@pytest.mark.parametrize("value", [1.2, np.nan, np.inf])
def test_a_value_out_of_tolerance_is_named(value):
    case = cases.Case({}, {"plan": np.ones(3)}, {"plan": np.full(3, 0.1)})
    assert case.problem({"plan": np.array([1, 1.09, 1])}) is None
    assert "1 of 3 values of plan are out of tolerance: [1]" in case.problem({"plan": np.array([1, value, 1])})


@pytest.mark.slow
@needs_qemu
def test_an_arm64_build_passes_verify_under_qemu_with_only_numpy_and_tinygrad(kiln):
    model = {"onnx": {"synthetic": "split"}, "cameras": ["1344x760"], "fused": True}
    kiln.registry({"m": model}).run("cross=true")
    assert "no selftest ran" in kiln.run("verify").output
    device = kiln.folder / "device"
    shutil.copytree(ROOT / "modelkiln_runtime", device / "vendored")
    for name in ("tinygrad", "ziglang"):
        (device / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    command = [*arm64_python(), "-m", "vendored", "verify", kiln.release("m")]
    assert "parity and selftests" in subprocess.check_output(command, cwd=device, env={"HOME": str(device)}, text=True)
    with (kiln.release("m") / "reference/step.npz").open("rb") as file:
        assert {"img_q", "feat_q", "policy"} <= set(cases.read(file)[0][0].expected)


@pytest.mark.slow
@needs_opencl
def test_tuning_writes_a_copy_that_passes_the_gate(kiln, built):
    """No GPU is at hand, so a build for PoCL plays the cross-build, with the reference outputs of the same model."""
    model = TINY | {"split": {"limit_mib": 0.001}}
    kiln.registry({"m": model}, target="opencl", targets={"opencl": {"env": {"NOLOCALS": 1}}}).run()
    release, copy = kiln.release("m", "opencl"), kiln.folder / "tuned"
    assert "leave out --tune" in kiln.fail("verify", release, "--tune", copy).output
    shutil.copytree(built / "reference", release / "reference")
    edit_manifest(release, lambda manifest: manifest["files"].update({"reference/network.npz": {}}))
    edit_manifest(release, lambda manifest: manifest["toolchain"].update(cross=True))
    vouch_for(release, "reference/network.npz")
    before = (release / "manifest.json").read_bytes()
    command = [sys.executable, "-m", "modelkiln_runtime", "verify", release, "--tune", copy]
    output = subprocess.check_output(command, env=kiln.environment(), text=True)
    assert output.startswith("tuned")
    assert "parity and selftests" in output
    assert (copy / "network_tinygrad.pkl.p00").exists()
    assert (release / "manifest.json").read_bytes() == before
