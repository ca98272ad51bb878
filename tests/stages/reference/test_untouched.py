"""A fault in our own reading of a file, which the build would share, does not get into a reference."""

import numpy as np
import pytest

from modelkiln_runtime.errors import KilnError
from stages.onnx_io import onnx_wire
from tests.stages.reference.test_tolerances import Judge, normal


def misread_by_four_bytes(monkeypatch):
    sized_field = onnx_wire.sized_field
    written = []

    def planted(number, body):
        written.append(body)
        return sized_field(number, str(int(body) + 4).encode() if written[-2:-1] == [b"offset"] else body)

    monkeypatch.setattr(onnx_wire, "sized_field", planted)


@pytest.mark.parametrize(
    ("dtype", "product", "words"),
    [
        ("float32", "MatMul", r"y\[\d+\] is .* when onnxruntime reads it by itself"),
        ("float16", "MatMul", r"y\[\d+\] is .* when onnxruntime reads it by itself"),
        ("int8", "MatMulInteger", "reads the weight w otherwise than onnx does"),  # onnxruntime may saturate here
    ],
)
def test_a_wrong_offset_of_a_weight_is_caught(tmp_path, monkeypatch, dtype, product, words):
    taken, given = ("uint8", "int32") if dtype == "int8" else [dtype.removesuffix("32")] * 2
    text = f"g ({taken}[1,64] x) => ({given}[1,24] y) {{ y = {product}(x, w) }}"
    weights = {"w": (20 * normal(64, 24)).astype(dtype), "after": np.zeros(4, np.float32)}
    Judge(tmp_path, text, weights)
    misread_by_four_bytes(monkeypatch)
    with pytest.raises(KilnError, match=words):
        Judge(tmp_path, text, weights)
