"""Exports with the warp on the CPU and the networks on an NVIDIA GPU."""

import pytest

from tests.support.devices import needs_gpu
from tests.support.exporting import HALF_PRECISION, consume, echo_entry

pytestmark = [pytest.mark.slow, needs_gpu]
TARGET, DEVICE, WARP_DEVICE = "cuda", "CUDA", "CPU"
SETTINGS = {"target": "two", "targets": {"two": {"extends": TARGET, "warp_device": WARP_DEVICE}}}


@pytest.mark.parametrize(("family", "container"), [("split", "plain"), ("supercombo", "arena"), ("stateful", "oob")])
def test_starpilot_across_two_devices(kiln, plain_tinygrad, family, container):
    kiln.registry({"m": echo_entry(kiln, family, {"starpilot": {"container": container}})}, **SETTINGS).run("export")
    build, environment = kiln.build("m", "two"), plain_tinygrad | {"DEV": DEVICE}
    error, found = consume(environment, "starpilot", build / "starpilot", build / "onnx", container)
    assert (error, found["warp_device"], found["execution_device"]) == (0, WARP_DEVICE, DEVICE)


def test_iq_pilot_across_two_devices(kiln, plain_tinygrad):
    entry = {"onnx": {"synthetic": "supercombo"}, "cameras": ["1344x760"], "exports": ["iq_warp", "iq_egpu"]}
    kiln.registry({"m": entry}, **SETTINGS).run()
    release, environment = kiln.release("m", "two"), plain_tinygrad | {"DEV": DEVICE}
    assert consume(environment, "iq", release, kiln.build("m", "two") / "onnx")[0] < HALF_PRECISION
    assert "4 selftests" in kiln.run("verify", release).output
