"""Builds on an imitation of a comma device, over SSH and on the device itself."""

import json
import signal
import sys

import pytest

from benchmarks.sshd import HOST
from tests.support import trees
from tests.support.adreno_tree import with_fake_adreno
from tests.support.disks import small_disk
from tests.support.fake_comma import FakeComma
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.kiln import TINY
from tests.support.processes import wait_until
from tests.support.small_onnx import write_dense
from tests.support.ssh_device import needs_sshd

pytestmark = [pytest.mark.slow, needs_sshd, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]
MIB, FLOOR = 1 << 20, (5 << 30) + (256 << 20)


def test_a_time_from_slow_cores_is_neither_judged_nor_kept(kiln, device):
    comma = FakeComma(device.root).park().break_a_core()
    device.registry(kiln, {"m": TINY | {"limits": {"step_ms": 1e-6}}})
    assert f"cannot use the fast cores of {HOST}" in kiln.run().output
    checks = kiln.manifest("m", "car")["units"]["network"]["checks"]
    assert "step_ms" in checks["not_made"] and "step_ms" not in checks["passed"]
    assert (
        json.loads((kiln.release("m", "car") / "measurements.json").read_text())["units"]["network"]["step_ms"] is None
    )
    comma.mend_the_core()
    assert "and the model's limit is 1e-06" in kiln.fail().output
    wait_until(comma.is_as_parked)


def test_a_build_that_is_killed_leaves_the_device_as_it_was(lone_kiln, device):
    comma = FakeComma(device.root).park()
    with device.holding() as until_held, device.registry(lone_kiln, {"m": TINY}).start() as build:
        until_held()
        assert comma.stays_on()
        build.send_signal(signal.SIGKILL)
        wait_until(lambda: comma.is_as_parked() and not device.processes())


def test_a_step_that_could_cost_a_recording_does_not_start(lone_kiln, new_device):
    with small_disk(new_device.root / "data", f"size={FLOOR + 8 * MIB}") as disk:
        (disk / "media/0/realdata").mkdir(parents=True)
        assert "would delete recorded drives" in new_device.registry(lone_kiln, {"m": TINY}).fail().output
        assert new_device.size() < 8 * MIB


def test_a_build_on_the_device_itself_leaves_room_for_what_a_step_writes(lone_kiln, tmp_path):
    with small_disk(tmp_path / "data", f"size={FLOOR + 4 * MIB}") as disk:
        (disk / "media/0/realdata").mkdir(parents=True)
        lone_kiln.cache, lone_kiln.env = disk / "cache", FakeComma(tmp_path).env
        (lone_kiln.folder / "large.onnx").write_bytes(bytes(2 * MIB))
        assert (
            "would delete recorded drives"
            in lone_kiln.registry({"m": {"onnx": {"network": "large.onnx"}}}).fail().output
        )


def test_a_drive_ends_a_build_on_the_device_itself(kiln, tmp_path):
    comma, gate = FakeComma(tmp_path / "comma").park(), tmp_path / "gate"
    target = {
        "tinygrad": str(vendor_tinygrad(tmp_path / "tree")),
        "env": {"GATE": str(gate), "GATED_OUTPUT": "outputs"},
    }
    with kiln.registry({"m": TINY}, targets={"cpu": target}).start(**comma.env) as build:
        wait_until(gate.with_suffix(".reached").exists, 120)
        comma.drive(True)
        assert "openpilot is driving on this machine" in build.communicate()[0]
    assert build.returncode == 1 and not comma.stays_on()


def test_a_native_qcom_build_on_the_fake_driver(kiln, device, tmp_path):
    comma, tree = FakeComma(device.root).park(), with_fake_adreno(trees.released("0.14.0"), tmp_path / "tree")
    write_dense(kiln.folder / "dense.onnx", width=64)
    model = {"onnx": {"network": "dense.onnx"}, "limits": {"step_ms": 1e6}}
    plain = {"MODELKILN_WITHOUT": "canonical pickles, kernel cache, kernel options, quick start"}  # a short probe
    device.registry(kiln, {"m": model}, {"extends": "qcom", "tinygrad": str(tree), "env": plain}).run()
    manifest = kiln.manifest("m", "car")
    assert (manifest["toolchain"]["device"], manifest["toolchain"]["cross"]) == ("QCOM", False)
    assert {"parity", "step_ms"} <= {*manifest["units"]["network"]["checks"]["passed"]}
    assert b"image2d_t" in (kiln.release("m", "car") / "network_tinygrad.pkl").read_bytes()
    wait_until(comma.is_as_parked)
