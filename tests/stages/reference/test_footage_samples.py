"""Frames of the footage become samples, and those that wake what the drawn ones leave off are chosen."""

import numpy as np
import pytest
from PIL import Image

from stages.reference import expected
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.small_onnx import write_graph

# One unit fires only on an even grey near 200, which no drawn sample shows.
GREY = """driver (uint8[1,96] input_img, float[1,3] calib) => (float[1,4] outputs) {
    pixels = Cast<to = 1>(input_img) off = Sub(pixels, grey) far = Abs(off) near = Gemm(far, w, b)
    awake = Relu(near) outputs = Concat<axis = 1>(awake, calib)
}"""
WEIGHTS = {"grey": np.float32(200), "w": np.full((96, 1), -1 / 96, "f"), "b": np.array([25], "f")}
DOUBLED = "\n_relu = Tensor.relu\nTensor.relu = lambda self: _relu(self) * (2 if self.shape == (1, 1) else 1)\n"


@pytest.mark.slow
def test_the_one_frame_that_wakes_a_unit_is_chosen_and_shows_its_fault(kiln):
    write_graph(kiln.folder / "dmonitoring.onnx", GREY, {name: np.asarray(each) for name, each in WEIGHTS.items()})
    (kiln.folder / "frames").mkdir()
    for frame in range(61):  # driver monitoring takes every twentieth
        Image.new("RGB", (64, 48), (210 if frame == 40 else 60,) * 3).save(kiln.folder / f"frames/{frame}.png")
    model = {"onnx": "dmonitoring.onnx", "model_size": "12x8", "cameras": ["64x48"], "footage": "frames"}
    kiln.registry({"m": model}, targets={"cpu": {"tinygrad": str(vendor_tinygrad(kiln.folder / "fork", DOUBLED))}})
    assert "With frame 2 of the footage" in " ".join(kiln.fail("validate:m:dmonitoring").output.split())
    labels = [sample.label for sample in expected.read(kiln.build("m") / "expected/dmonitoring.npz").samples]
    assert [label for label in labels if "footage" in label] == ["frame 2 of the footage"]
