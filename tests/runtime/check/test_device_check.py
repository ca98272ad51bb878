"""What a cross-build must pass on its device. A build for this machine's own processor can meet its device at once."""

import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from modelkiln_runtime.check import device_check
from modelkiln_runtime.check.expected import read, write
from modelkiln_runtime.check.parity import Case, ParityError, compare_cases
from modelkiln_runtime.format import parts
from tests.support.devices import HERE, arm64_python, needs_opencl, needs_qemu
from tests.support.exporting import shrunk_entry
from tests.support.fake_comma import FakeComma
from tests.support.kiln import ROOT, SHORT_PROBE, TINY, Kiln, copy_code, edit_manifest
from tests.support.sleeping_models import write_sleeping
from tests.support.small_onnx import write_convolutions

LOAD = """
    import sys, modelkiln_runtime
    for options in ({}, {"allow_unverified": True}):
        try:
            print(modelkiln_runtime.load(sys.argv[1], **options).name)
        except modelkiln_runtime.ReleaseError as error:
            print(error)
"""
# The emulator is made from a kernel's source, so it cannot see what the target's compiler did to it.
MISCOMPILE = """
    import pickle, sys
    from tinygrad import Device
    from tinygrad.uop import Ops
    from modelkiln_runtime.run import compatibility
    compatibility.open_device("CPU")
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


def blob(path):
    return {"size": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


def vouch_for(release, name):
    edit_manifest(release, lambda manifest: manifest["files"][name].update(blob(release / name)))


def cut_in_two(release, name):
    pieces = parts.split(release / name, release, name, "parts", (release / name).stat().st_size * 2 // 3)
    (release / name).unlink()
    index = {f"{name}.sha256": blob(release / f"{name}.sha256")}
    cut = {"parts": {piece.name: blob(piece) for piece in pieces}, "index": index}
    edit_manifest(release, lambda manifest: manifest["files"][name].update(cut))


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


@pytest.mark.slow
def test_verify_runs_the_twin_of_a_cross_build_on_the_device(kiln):
    model = {"onnx": str(write_sleeping(kiln.folder / "m.onnx", "gate"))}
    kiln.registry({"m": model}, target="here", targets={"here": HERE}).run()
    kiln.run("verify")
    kiln.python(MISCOMPILE, kiln.build("m", "here") / "twin_units/network/unit.pkl", DEV="CPU")
    assert "twin: with live weights, network fails on this device: parity" in kiln.fail("verify").output
    assert "twin: with live weights" in kiln.fail("verify", kiln.release("m", "here")).output
    assert "has not passed on its hardware" in kiln.python(LOAD, kiln.release("m", "here"))


@pytest.mark.slow
def test_verify_runs_the_twin_of_a_native_build_too(kiln):
    model = {"onnx": str(write_sleeping(kiln.folder / "m.onnx", "gate"))}
    kiln.registry({"m": model}, targets={"cpu": {"optimize": False}}).run()
    kiln.run("verify")
    kiln.python(MISCOMPILE, kiln.build("m") / "twin_units/network/unit.pkl", DEV="CPU")
    assert "twin: with live weights, network fails on this device: parity" in kiln.fail("verify").output


def test_a_device_whose_replays_freeze_after_many_calls_fails(kiln, release):
    script = """
        import itertools, pathlib, sys
        from modelkiln_runtime.verify import verify
        from modelkiln_runtime.run import buffers
        writes, write = itertools.count(), buffers.Slot.write
        buffers.Slot.write = lambda slot, value: write(slot, value) if next(writes) < 1000 else None
        print(verify(pathlib.Path(sys.argv[1])).problems)
    """
    assert "network fails on this device: replay: after 5" in kiln.python(script, release, DEV="CPU")


@pytest.mark.slow
def test_the_time_limits_are_held_on_the_device_and_only_on_fast_cores(kiln, release, tmp_path):
    path = release / "reference/network.npz"
    with path.open("rb") as file:
        known, _ = read(file)
    write(path, known, limit_ms=1e-6)
    vouch_for(release, "reference/network.npz")
    comma = FakeComma(tmp_path / "comma").park().break_a_core()
    before = (release / "measurements.json").read_bytes()
    output = kiln.fail("verify", release, **comma.env).output
    assert "step_ms was not checked" in output and "limit is" not in output
    assert (release / "measurements.json").read_bytes() == before
    comma.mend_the_core()
    assert "the model's limit is 1e-06" in kiln.fail("verify", release, **comma.env).output
    write(path, known, limit_ms=None, frame_ms=1e-6)
    vouch_for(release, "reference/network.npz")
    assert "frame_ms: a frame takes too long" in kiln.fail("verify", release, **comma.env).output
    assert "frame_ms was not checked" in kiln.fail("verify", release, **comma.break_a_core().env).output


def test_the_runtimes_own_verify_leaves_a_driving_car_alone(kiln, release, tmp_path):
    kiln.command = [sys.executable, "-m", "modelkiln_runtime"]
    assert "is driving" in kiln.fail("verify", release, **FakeComma(tmp_path).drive(True).env).output


@pytest.mark.parametrize("value", [1.2, np.nan, np.inf])
def test_a_value_out_of_tolerance_is_named(value):
    case = Case({}, {"plan": np.ones(3)}, {"plan": np.full(3, 0.1)})
    assert compare_cases({}, [{"plan": np.array([1, 1.09, 1])}], [case])["plan"].share == pytest.approx(0.9)
    with pytest.raises(ParityError, match=r"plan\[1\] is off by 0.2|1 values of plan are NaN or infinite"):
        compare_cases({}, [{"plan": np.array([1, value, 1])}], [case])


@pytest.mark.slow
@needs_qemu
def test_an_arm64_build_passes_verify_under_qemu_with_only_numpy_and_tinygrad(kiln):
    kiln.registry({"m": shrunk_entry(kiln, "split", fused=True)}).run("cross=true")
    assert "no selftest ran" in kiln.fail("verify").output
    device = kiln.folder / "device"
    copy_code(ROOT / "modelkiln_runtime", device / "vendored")
    for name in ("tinygrad", "ziglang"):
        (device / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    command = [*arm64_python(), "-m", "vendored", "verify", kiln.release("m")]
    bare = {"HOME": str(device), "PATH": os.defpath, "PYTHONPATH": str(SHORT_PROBE)}
    assert "parity and selftests" in subprocess.check_output(command, cwd=device, env=bare, text=True)
    with (kiln.release("m") / "reference/step.npz").open("rb") as file:
        assert {"img_q", "feat_q", "policy"} <= set(read(file)[0][0].expected)


@pytest.mark.slow
@needs_opencl
def test_tuning_writes_a_copy_that_passes_the_gate(kiln):
    """No GPU is at hand, so a build for PoCL plays the cross-build, with the reference outputs of the same model."""
    model = {"onnx": {"network": write_convolutions(kiln.folder / "a.onnx").name}}
    kiln.registry({"m": model}, target="opencl", targets={"opencl": {"env": {"NOLOCALS": 1}}, "here": HERE}).run()
    kiln.run("target=here")
    release, copy = kiln.release("m", "opencl"), kiln.folder / "tuned"
    assert "leave out --tune" in kiln.fail("verify", release, "--tune", copy).output
    shutil.copytree(kiln.release("m", "here") / "reference", release / "reference")
    edit_manifest(release, lambda manifest: manifest["files"].update({"reference/network.npz": {}}))
    edit_manifest(release, lambda manifest: manifest["toolchain"].update(cross=True))
    vouch_for(release, "reference/network.npz")
    cut_in_two(release, "network_tinygrad.pkl")
    before = (release / "manifest.json").read_bytes()
    command = [sys.executable, "-m", "modelkiln_runtime", "verify", release, "--tune", copy]
    output = subprocess.check_output(command, env=kiln.environment(), text=True)
    assert output.startswith("tuned")
    assert "parity and selftests" in output
    assert (copy / "network_tinygrad.pkl.p01").exists()
    assert (release / "manifest.json").read_bytes() == before


@pytest.mark.slow
def test_a_digest_that_the_fork_would_recompute_must_be_the_devices_own(kiln):
    model = {"onnx": {"synthetic": "supercombo"}, "cameras": ["1344x760"], "exports": ["iq_warp"]}
    kiln.registry({"m": model}, target="here", targets={"here": HERE}).run()
    release, copy = kiln.release("m", "here"), kiln.folder / "tuned"
    entry = kiln.manifest("m", "here")["exports"]["iq_warp"]["units"]["warp_1344x760"]
    for path in (release / entry["file"], release / "manifest.json"):  # as if the emulator had rounded otherwise
        path.write_bytes(path.read_bytes().replace(entry["selftest"].encode(), b"0" * 64))
    vouch_for(release, entry["file"])
    assert "the fork would discard it" in kiln.fail("verify", release).output
    assert "parity and selftests" in kiln.run("verify", release, "--tune", copy).output
    assert entry["selftest"].encode() in (copy / entry["file"]).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_sound", "outlasts", "is_caught"),
    [
        ("sum(slept) < 224", True, True),
        ("sum(slept) < 224", False, False),
        ("sum(slept) < 999", True, False),
        ("len(slept) < 4096", True, True),  # it counts its wakes
    ],
)
def test_a_car_s_device_that_freezes_after_minutes_is_caught(kiln, release, is_sound, outlasts, is_caught):
    script = f"""
        import pathlib, sys, time
        from modelkiln_runtime.check import device_check
        from modelkiln_runtime.format.devices import Dev
        from modelkiln_runtime.run.unit import Unit
        from modelkiln_runtime.verify import verify
        slept, now, sound, last = [], time.monotonic, Unit.call, {{}}
        time.sleep, time.monotonic = slept.append, lambda: now() + sum(slept)
        Dev.fits_a_car, device_check._OUTLAST_S = True, {device_check._OUTLAST_S}
        def call(unit, *given):
            last[unit.jit] = sound(unit, *given) if {is_sound} else last[unit.jit]
            return last[unit.jit]
        Unit.call = call
        print(*verify(pathlib.Path(sys.argv[1]), {outlasts}).problems)
    """
    found = kiln.python(script, release, DEV="CPU").strip()
    assert "s after the device was opened" in found if is_caught else not found


@pytest.mark.slow
def test_verify_renews_a_pass_whose_selftests_no_longer_hold(kiln):
    model = shrunk_entry(kiln, "split", 0, cameras=["64x48"])
    kiln.registry({"m": model}, target="here", targets={"here": HERE}).run()
    kiln.run("verify", release := kiln.release("m", "here"))
    measured = json.loads((file := release / "measurements.json").read_text())
    measured["on_device"]["vision"]["selftest"] = "0" * 64
    file.write_text(json.dumps(measured))
    assert "computes differently here" in kiln.python(LOAD, release)
    kiln.run("verify", release)
    assert kiln.python(LOAD, release).splitlines() == ["m", "m"]
