"""The kernels that we write for CUDA, on the GPU and in its emulator."""

import re

import numpy as np
import pytest

from tests.support.devices import needs_gpu, needs_nvrtc
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.small_onnx import write_dense, write_graph

pytestmark = pytest.mark.slow
_PRODUCTS = "import runpy; runpy.run_module('tests.support.warp_kernels', run_name='__main__')"
# Rows that fill a warp badly, need several, or are too long; an axis that is not the last; and one vector used twice.
_ROWS = """rows (float16[1,2,19,45] x, float[3,700] long, float[2,2100] longer) =>
    (float16[1,2,19,45] attended, float16[1,2,19,45] across, float[3,700] normal, float[2,2100] spread) {
    normed = LayerNormalization<epsilon = 0.5>(x, gain, shift)
    turned = Transpose<perm = [0, 1, 3, 2]>(normed)
    keys = Mul(turned, scale)
    scores = MatMul(normed, keys)
    masked = Add(scores, mask)
    weights = Softmax(masked)
    mixed = MatMul(weights, normed)
    summed = Add(mixed, x)
    attended = LayerNormalization(summed, gain, gain)
    across = Softmax<axis = 2>(x)
    normal = LayerNormalization(long, wide)
    spread = Softmax(longer)
}"""
_FORGETS_A_SUM = """
from tinygrad.uop.ops import UOp as _UOp
_UOp.wmma = lambda a, b, sums, *rest, theirs=_UOp.wmma: theirs(a, b, sums.const_like(0), *rest)
"""


@pytest.mark.parametrize(
    ("device", "dev", "count"),
    [
        pytest.param("emulator", "CUDA:CUDA:sm_90", 2, marks=needs_nvrtc),
        pytest.param("gpu", "CUDA", 6, marks=needs_gpu),
    ],
)
def test_any_warp_tiling_computes_what_tinygrad_does(kiln, device, dev, count):
    kiln.python(_PRODUCTS, device, count, DEV=dev, PARALLEL="0", CACHEDB=str(kiln.folder / "cache.db"))


@pytest.mark.parametrize("cross", [pytest.param("true", marks=needs_nvrtc), pytest.param("false", marks=needs_gpu)])
def test_normalising_and_softmax_are_one_kernel_each_and_agree_with_onnxruntime(kiln, cross):
    random = np.random.default_rng(0)
    halves = {"gain": random.normal(size=45), "shift": random.normal(size=45), "scale": np.array(0.05)}
    halves["mask"] = np.triu(np.full((19, 19), -np.inf), 1)
    weights = {name: values.astype("float16") for name, values in halves.items()} | {"wide": random.random(700, "f")}
    write_graph(kiln.folder / "m.onnx", _ROWS, weights)
    kiln.registry({"m": {"onnx": {"network": "m.onnx"}}}, target="cuda").run(f"cross={cross}")
    assert "parity" in kiln.manifest("m", "cuda")["units"]["network"]["checks"]["passed"]
    pickled = (kiln.release("m", "cuda") / "network_tinygrad.pkl").read_bytes()
    assert set(re.findall(rb"\) ((?:layer_norm|softmax|product)[\d_]+)\(", pickled)) == {
        *(b"layer_norm_1_2_19_45", b"layer_norm_3_700", b"softmax_1_2_19_19"),
        *(b"product_2_19_19_45", b"product_2_19_45_19"),
    }


@needs_nvrtc
def test_they_stand_aside_under_a_tinygrad_that_gets_them_wrong(kiln):
    vendor_tinygrad(kiln.folder / "fork", _FORGETS_A_SUM)
    without = {"MODELKILN_WITHOUT": "canonical pickles, kernel cache, quick start"}  # which only saves trials
    write_dense(kiln.folder / "m.onnx")
    kiln.registry({"m": {"onnx": "m.onnx"}}, target="cuda", targets={"cuda": {"tinygrad": "fork", "env": without}})
    assert "no kernel options: a product and its normalisation gave wrong" in kiln.run("cross=true", "compile").output
