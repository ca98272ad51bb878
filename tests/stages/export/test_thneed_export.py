"""The thneed export, built with the real command on real OpenCL drivers."""

import json
import pickle
import weakref
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

from modelkiln_runtime.check.route import Route
from modelkiln_runtime.format import memory, thneed_file
from tests.support.devices import needs_opencl, needs_rusticl, rusticl_python
from tests.support.echo_models import write_echo_models
from tests.support.kiln import TINY
from tests.support.small_onnx import write_convolutions

REPLAY = """
    import json, sys, numpy
    sys.modules["tinygrad"] = None
    from modelkiln_runtime.thneed import Thneed
    print(json.dumps(Thneed(sys.argv[1])(**numpy.load(sys.argv[2]))["outputs"].tolist()))
"""


def replay_error(kiln, source):
    """On PoCL, for an input that the build never saw."""
    session = onnxruntime.InferenceSession(source)
    (given,) = session.get_inputs()
    inputs = {given.name: np.random.default_rng(7).uniform(-1, 1, given.shape).astype(np.float32)}
    np.savez(kiln.folder / "inputs.npz", **inputs)
    replayed = json.loads(kiln.python(REPLAY, exported(kiln), kiln.folder / "inputs.npz"))
    return np.abs(replayed - session.run(None, inputs)[0]).max()


def exported(kiln):
    return kiln.build("m", "opencl") / "thneed/m_network.thneed"


def queue_of(path):
    return thneed_file.decode(path.read_bytes(), path)


def test_an_input_outlives_its_caller_while_opencl_has_yet_to_copy_it():
    array = np.ones(4)
    view, alive = memory.writable(array), weakref.ref(array)
    del array
    assert alive() is not None
    del view
    assert alive() is None


def test_another_target_is_refused_before_anything_compiles(kiln):
    result = kiln.registry({"m": TINY | {"exports": ["thneed"]}}).fail("export")
    assert "add target=opencl" in result.output
    assert not [step for step in result.ran if step.startswith("compile")]


@pytest.mark.slow
@needs_opencl
def test_sources_and_binaries_replay_and_a_damaged_weight_fails_validation(kiln):
    source = write_convolutions(kiln.folder / "a.onnx")
    for binaries, stored in ((True, bytes), (False, str)):
        model = {"onnx": {"network": source.name}, "exports": {"thneed": {"binaries": binaries}}}
        kiln.registry({"m": model}, target="opencl").run()
        assert {type(program) for program in queue_of(exported(kiln)).programs.values()} == {stored}
        assert replay_error(kiln, source) < 1e-4

    (bundled,) = kiln.build("m", "opencl").rglob("{model}_network.thneed")
    weight = max((memory.contents or b"" for memory in queue_of(bundled).objects.values()), key=len)
    bundled.write_bytes(bundled.read_bytes().replace(weight, bytes(64) + weight[64:]))
    assert "parity" in kiln.fail("--single", "validate:m:export_thneed").output


@pytest.mark.slow
@needs_opencl
def test_a_supercombo_is_right_when_it_is_fed_as_openpilot_feeds_it(kiln):
    from modelkiln_runtime.thneed import Thneed

    source = write_echo_models(kiln.folder / "echo", "supercombo_20hz")["supercombo"]
    kiln.registry({"m": {"onnx": "echo", "model_size": "16x8", "exports": ["thneed"]}}, target="opencl").run("export")
    folder, session = kiln.build("m", "opencl") / "thneed", onnxruntime.InferenceSession(source)
    chance, replay = np.random.default_rng(3), Thneed(folder / "supercombo.thneed")
    inputs = {each.name: chance.integers(0, 256, each.shape).astype(np.float32) for each in session.get_inputs()}
    assert [(port.name, port.size) for port in replay.inputs[::-1]] == [(key, x.nbytes) for key, x in inputs.items()]
    for number in range(1, 121):
        inputs["input_imgs"][:], inputs["big_input_imgs"][:] = number, number + 125
        assert np.array_equal(replay(**inputs)["outputs"], expected := session.run(None, inputs)[0])
    metadata = pickle.loads((folder / "supercombo_metadata.pkl").read_bytes())
    assert metadata["output_shapes"]["outputs"] == expected.shape
    assert (folder / "m_supercombo.thneed").read_bytes() == (folder / "supercombo.thneed").read_bytes()

    (leg,) = Route.read(route := kiln.build("m", "opencl") / "expected/route.npz").legs
    route.unlink()  # it may be a link to the cache
    Route([replace(leg, desires=np.roll(leg.desires, 1, axis=0))]).write(route)
    assert "With frame" in kiln.fail("--single", "validate:m:export_thneed").output

    (bundled,) = kiln.build("m", "opencl").rglob("{model}_supercombo.thneed")
    queue = queue_of(bundled)
    *others, wide, road = queue.inputs
    for ports, cause in (
        (queue.inputs[::-1], "consumer: openpilot supplies 1536 bytes of input_imgs"),
        ((*others, wide, replace(road, size=road.size // 4, dtype="uint8")), "where the file takes 384"),
        ((*others, road, wide), "parity"),
    ):
        for file in (bundled, bundled.with_name("supercombo.thneed")):
            file.unlink()  # it may be a link to the cache
            file.write_bytes(thneed_file.encode(replace(queue, inputs=ports)))
        assert cause in kiln.fail("--single", "validate:m:export_thneed").output


@pytest.mark.slow
@needs_opencl
@needs_rusticl
@pytest.mark.parametrize(("half", "tolerance"), [(0, 1e-4), (1, 0.05)])
def test_a_build_with_images_replays_on_its_own_driver_and_on_another(kiln, tmp_path, half, tolerance):
    source = write_convolutions(kiln.folder / "a.onnx")
    target = {"python": rusticl_python(tmp_path / "rusticl"), "env": {"IMAGE": 1, "FLOAT16": half}}
    model = {"onnx": {"network": source.name}, "exports": ["thneed"]}
    kiln.registry({"m": model}, target="opencl", targets={"opencl": target}).run()
    queue = queue_of(exported(kiln))
    images = [memory for memory in queue.objects.values() if memory.image]
    assert any(memory.contents and memory.image.float32 != half for memory in images)
    assert any(launch.name.startswith("reform") for launch in queue.launches)
    assert replay_error(kiln, source) < tolerance


@pytest.mark.slow
@needs_opencl
def test_real_driver_monitoring_replays_and_agrees_with_onnxruntime(kiln, data):
    source = data / "dmonitoring_0.8.9.onnx"
    kiln.registry({"m": {"onnx": {"network": str(source)}, "exports": ["thneed"]}}, target="opencl").run("export")
    assert replay_error(kiln, source) < 1e-4
