"""What the samples cover, and `reference:<model>:<unit>` through the real command."""

import numpy as np
import pytest

from modelkiln_runtime.format.signature import COMPUTE, HOST, Argument
from stages.reference import expected
from stages.reference.inputs import Inputs
from stages.reference.network import Reference
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.small_onnx import write_dense, write_graph

DRIVING = {
    "img": Argument((1, 12, 16, 32), "uint8", COMPUTE),
    "desire_pulse": Argument((1, 25, 8), "float32", HOST),
    "traffic_convention": Argument((1, 2), "float32", HOST),
    "lateral_control_params": Argument((1, 2), "float32", HOST),
    "calib": Argument((1, 3), "float32", HOST),
}
DEPTH = "g (float[1,64] x) => (float[1,64] y) { y = Log(x) }"


@pytest.mark.parametrize("seed", range(3))
def test_nine_samples_hold_all_that_a_drive_can_bring(seed):
    samples = Inputs(DRIVING).samples(seed)
    values = {name: np.concatenate([sample.inputs[name] for sample in samples]) for name in DRIVING}
    assert len(samples) == 9 and [sample.label for sample in samples if sample.optional] == ["zeros"]
    assert (values["desire_pulse"].max(axis=0) == [0, 1, 1, 1, 1, 1, 1, 1]).all()
    assert {tuple(row) for row in values["traffic_convention"]} == {(1, 0), (0, 1), (0, 0)}
    assert values["lateral_control_params"][:, 0].max() >= 40
    assert 0.05 < np.abs(values["calib"]).max() <= 0.151
    assert [0] in (levels := [np.unique(each[:4]).tolist() for each in values["img"]])
    assert [255] in levels and [0, 255] in levels and max(map(len, levels)) > 250


@pytest.mark.parametrize(
    ("dtype", "span", "ends"), [("uint8", (-5, 300), (0, 255)), ("int64", (2.5, 9), (3, 9)), ("bool", (0, 9), (0, 1))]
)
def test_an_integers_range_is_kept_to_whole_numbers_of_its_type(dtype, span, ends):
    samples = Inputs({"x": Argument((40,), dtype, HOST)}, plain=True, ranges={"x": span}).samples()
    values = np.stack([sample.inputs["x"] for sample in samples])
    assert (values.min(), values.max(), values.dtype) == (*ends, dtype)


@pytest.mark.slow
def test_one_reference_serves_every_target_and_tinygrad(lone_kiln):
    write_dense(lone_kiln.folder / "m.onnx")
    fork = {"extends": "cpu", "tinygrad": str(vendor_tinygrad(lone_kiln.folder / "fork", "\n"))}
    lone_kiln.registry({"m": {"onnx": "m.onnx"}}, targets={"fork": fork, "car": {"extends": "qcom", "cross": True}})
    assert "reference:m:network" in lone_kiln.run("reference").built
    for target in ("fork", "car"):
        assert "reference:m:network" in lone_kiln.run("reference", f"target={target}").restored
    lone_kiln.registry({"m": {"onnx": "m.onnx", "tolerance": {"rtol": 0.1}}})
    assert lone_kiln.run("reference").ran == set()


def test_nothing_that_runs_an_artifact_imports_onnx(kiln):
    script = """
        import sys
        import modelkiln_runtime.check.device_check, stages.selftest, stages.export.validate, stages.export.thneed
        import stages.validate.drive
        print(sorted({"onnx", "onnxruntime"} & sys.modules.keys()))
    """
    assert kiln.python(script, DEV="CPU") == "[]\n"


@pytest.mark.slow
def test_input_ranges_keep_every_sample_within_them_and_a_nan_points_to_them(kiln):
    write_graph(kiln.folder / "depth.onnx", DEPTH)
    output = kiln.registry({"depth": {"onnx": "depth.onnx"}}).fail("reference").output
    assert "onnxruntime's own y is NaN" in output and "`input_ranges`" in output
    kiln.registry({"depth": {"onnx": "depth.onnx", "input_ranges": {"x": [0.1, 80]}}}).run()
    values = np.stack(
        [each.inputs["x"] for each in expected.read(kiln.build("depth") / "expected/network.npz").samples]
    )
    assert (values.min(), values.max()) == (np.float32(0.1), 80)
    assert "ok" in kiln.run("verify").output


@pytest.mark.parametrize(
    ("ranges", "words"),
    [
        ({"z": [0, 1]}, "`input_ranges` names z, but the model takes x"),
        ({"x": [80, 0.1]}, "give the least and then the most"),
        ({"x": 80}, "as in [0.1, 80]"),
    ],
)
def test_a_wrong_range_is_refused(kiln, ranges, words):
    write_graph(kiln.folder / "depth.onnx", DEPTH)
    assert words in kiln.registry({"depth": {"onnx": "depth.onnx", "input_ranges": ranges}}).fail("reference").output


def test_a_folder_whose_name_is_not_utf8_is_read(tmp_path):
    folder = write_dense(tmp_path / "caf\udce9" / "model.onnx").parent
    assert Reference(folder)({"x": np.ones((1, 16))})["outputs"].shape == (1, 24)
