"""Exports on an NVIDIA GPU, some with the warp on the CPU."""

import pytest

from tests.support.devices import needs_gpu
from tests.support.echo_models import write_echo_models
from tests.support.exporting import HALF_PRECISION, consume, echo_entry
from tests.support.layouts import LAYOUTS, entry_of, error_of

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


@pytest.mark.parametrize("name", ["generic", "sptg_stateful", "ring", "ring_in_place", "warp_history", "iq_3", "iq_5"])
def test_no_state_or_queue_races(kiln, plain_tinygrad, name):
    """At the real size, a queue takes a GPU many waves of threads to move. The echoes are still exact."""
    entry = entry_of(kiln, name, cameras=["768x448"], model_size="512x256")
    paths = write_echo_models(kiln.folder / "large", LAYOUTS[name][0], (512, 256))
    entry["onnx"] = {component: str(path) for component, path in paths.items()}
    kiln.registry({name: entry}, target=TARGET).run()
    assert error_of(kiln, name, plain_tinygrad | {"DEV": DEVICE}, kiln.release(name, TARGET), TARGET) == 0
    kiln.run("verify")


def test_a_warp_keeps_its_queues_on_another_device(kiln, plain_tinygrad):
    kiln.registry({"m": entry_of(kiln, "warp_history")}, **SETTINGS).run("export")
    build, environment = kiln.build("m", "two"), plain_tinygrad | {"DEV": DEVICE}
    assert consume(environment, "warp_history", build, build / "onnx", WARP_DEVICE, script="layout_consumer.py")[0] == 0
