"""Devices that differ from this machine: another Python, another processor, a GPU."""

import os

import pytest

from benchmarks.sshd import SSHD
from stages.protocol.capabilities import PROVIDERS, WITHOUT, Capability
from tests.support.devices import ARM64, PYTHON_3_13, foreign_python, needs_gpu, needs_python_3_13, needs_qemu
from tests.support.kiln import TINY
from tests.support.rebuilding import is_relinked
from tests.support.ssh_device import Device, assert_same_release, needs_sshd
from tests.support.trees import released

pytestmark = pytest.mark.slow


@needs_sshd
@needs_python_3_13
@pytest.mark.parametrize("version", ["0.13.0", "0.14.0"])
def test_a_release_from_another_python_equals_the_local_one(kiln, tmp_path, version):
    device = Device(tmp_path / "device", foreign_python(PYTHON_3_13, tmp_path / "python"))
    tinygrad = {"tinygrad": str(released(version))}
    device.registry(kiln, {"m": TINY}, tinygrad, targets={"cpu": tinygrad}).run()
    assert kiln.manifest("m", "car")["toolchain"]["libraries"]["python"] == "3.13"
    kiln.run("target=cpu")
    assert_same_release(kiln, "m")
    assert "1 selftest" in kiln.run("verify", "target=cpu", kiln.release("m", "car")).output


@needs_sshd
@needs_qemu
def test_an_arm64_device_builds_for_itself(kiln, tmp_path):
    device = Device(tmp_path / "device", foreign_python(ARM64, tmp_path / "python"))
    plain = {WITHOUT: ",".join(each for each in PROVIDERS if each != Capability.BINARY_CACHE)}  # qemu is slow
    device.registry(kiln, {"m": TINY}, {"env": plain}).run()
    toolchain = kiln.manifest("m", "car")["toolchain"]
    assert (toolchain["arch"], toolchain["cross"]) == ("arm64,generic", False)


@needs_gpu
def test_cuda_at_the_far_end_of_a_pipe(cold_kiln, tmp_path, numpy_only):
    """Through OpenSSH's server if there is one, and else straight into a shell."""
    kiln = cold_kiln  # were m1 restored from a shared cache, the device would have no template for m2
    device = Device(tmp_path / "device", numpy_only, has_sshd=os.path.exists(SSHD))
    models = {f"m{seed}": {"onnx": {"synthetic": "split", "seed": seed}, "fused": True} for seed in (1, 2)}
    device.registry(kiln, models, {"extends": "cuda"}, cameras=["1344x760"]).run("release:m1")
    kiln.run()
    assert is_relinked(kiln, "m2", "vision", "car")
    assert kiln.manifest("m2", "car")["units"]["step"]["checks"]["validated_on"].startswith("CUDA (sm_")
    assert kiln.run("verify").output.count("4 selftests") == 2
    assert not device.processes()
    kiln.env["MODELKILN_SSH"] = "false"
    assert not kiln.run().ran
