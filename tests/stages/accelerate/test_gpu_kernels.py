"""Our CUDA kernels on the GPU, in its own form and in the one that a Jetson Orin gets."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.cuda_cases import KERNELS, LAYERS
from tests.support.devices import needs_gpu
from tests.support.small_onnx import write_convolutions

pytestmark = [pytest.mark.slow, needs_gpu]
_CHECKS_A_FAULTY_PRODUCT = """
    from tinygrad import Device
    from stages.accelerate.cuda import fusing, nvrtc, product
    product._ENDING = product._ENDING.replace("+= loaded", "-= loaded")
    fusing.check("CUDA", nvrtc.gpu_of(Device["CUDA"].arch))
"""


@pytest.mark.parametrize("form", ["own", "orin"])
@pytest.mark.parametrize("case", KERNELS)
def test_any_division_of_the_work_agrees_with_onnxruntime(kiln, case, form):
    found = json.loads(kiln.python(LAYERS, "gpu", form, case, DEV="CUDA", PARALLEL="0"))
    assert found[f"{case} float16"] == sorted(KERNELS[case])


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(kiln, tool):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", sys.executable, "-c", LAYERS, "gpu", "own"]
    environment = kiln.environment(DEV="CUDA", PARALLEL="0", LRU="0", NO_MEMORY_PLANNER="1")
    done = subprocess.run(command, cwd=kiln.folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and re.search(r"SUMMARY: 0 (errors|hazards)", done.stdout), done.stdout + done.stderr


def test_the_probes_check_catches_a_wrong_product(kiln):
    with pytest.raises(AssertionError, match="a product gave wrong values"):
        kiln.python(_CHECKS_A_FAULTY_PRODUCT, DEV="CUDA")


def test_a_release_holds_our_kernels_and_none_of_our_python(kiln):
    write_convolutions(kiln.folder / "m.onnx")
    kiln.registry({"m": {"onnx": {"network": "m.onnx"}}}, target="cuda").run()
    assert "CUDA kernels" in kiln.manifest("m", "cuda")["capabilities"]
    pickled = (kiln.release("m", "cuda") / "network_tinygrad.pkl").read_bytes()
    assert b"product_1_32_8_72" in pickled and b"stages." not in pickled
