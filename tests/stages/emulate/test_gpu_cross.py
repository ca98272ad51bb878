"""A cross-build for CUDA with the GPU hidden, which then meets it. The GPU must be of sm_90."""

import pytest

from tests.support.devices import needs_gpu
from tests.support.exporting import HALF_PRECISION, consume

pytestmark = [pytest.mark.slow, needs_gpu]


def test_a_full_size_model_passes_verify_and_120_frames(kiln, plain_tinygrad):
    model = {"onnx": {"synthetic": "split", "size": "full"}, "cameras": ["1928x1208", "1344x760"]}
    kiln.registry({"m": model | {"exports": ["starpilot"]}}, target="cuda").run("cross=true", CUDA_VISIBLE_DEVICES="")
    release = kiln.release("m", "cuda")
    assert "parity and selftests" in kiln.run("verify").output
    kiln.python("import sys, modelkiln_runtime; modelkiln_runtime.load(sys.argv[1], (1344, 760))", release, DEV="CUDA")
    sources = kiln.build("m", "cuda") / "onnx"
    assert consume(plain_tinygrad | {"DEV": "CUDA"}, "starpilot", release / "starpilot", sources)[0] < HALF_PRECISION
