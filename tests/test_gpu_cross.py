"""Cross-builds for CUDA with the GPU hidden, which then meet it."""

import json

import pytest

from tests.convolution_model import write_convolutions
from tests.exporting import HALF_PRECISION, consume
from tests.test_gpu_runtime import has_gpu

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not has_gpu(), reason="needs an NVIDIA GPU of sm_90")]
TARGET, DEVICE, SIZE = {"extends": "cuda", "cross": True}, "CUDA", "full"


def build_blind(kiln, model, **env):
    kiln.registry({"m": model}, target="blind", targets={"blind": TARGET | {"env": env}})
    print(kiln.run(CUDA_VISIBLE_DEVICES="").output)
    return kiln.release("m", "blind")


def test_a_full_size_model_passes_verify_and_120_frames(kiln, plain_tinygrad):
    model = {"onnx": {"synthetic": "split", "size": SIZE}, "cameras": ["1928x1208", "1344x760"]}
    release = build_blind(kiln, model | {"exports": ["starpilot"]})
    print(verdict := kiln.run("verify").output)
    assert "parity and selftests" in verdict
    kiln.python("import sys, modelkiln_runtime; modelkiln_runtime.load(sys.argv[1], (1344, 760))", release, DEV=DEVICE)
    sources = kiln.build("m", "blind") / "onnx"
    print(error := consume(plain_tinygrad | {"DEV": DEVICE}, "starpilot", release / "starpilot", sources)[0])
    assert error < HALF_PRECISION


def test_guessed_work_groups_run_and_tuned_ones_compute_the_same(kiln):
    model = {"onnx": {"network": write_convolutions(kiln.folder / "a.onnx").name}, "cameras": []}
    release, copy = build_blind(kiln, model, NOLOCALS=1), kiln.folder / "tuned"
    print(kiln.run("verify").output, kiln.run("verify", release, "--tune", copy).output)
    guessed, tuned = (json.loads((each / "measurements.json").read_text())["on_device"] for each in (release, copy))
    assert guessed["network"]["selftest"] == tuned["network"]["selftest"]
