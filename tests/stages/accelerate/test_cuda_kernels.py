"""Our CUDA kernels without a GPU: their source runs in a simulator, and NVRTC compiles it."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.accelerate.cuda.views import View, place
from tests.support.cuda_cases import KERNELS, LAYERS
from tests.support.devices import needs_cxx, needs_nvrtc

_SIMULATED = """
    import pathlib, os
    from modelkiln_runtime.run import host
    os.environ["CC"] = host.write_clang_shim(pathlib.Path.cwd())
    from stages.accelerate.cuda import product
    {fault}
"""
_COMPILED = """
    from stages.accelerate.cuda import attention, nvrtc, product, tiles
    from stages.accelerate.cuda.elementwise import Chain
    from stages.accelerate.cuda.kernel import Kernel
    from stages.accelerate.cuda.views import View
    from stages.accelerate.cuda.window import Window
    from stages.emulate import compilers

    compilers.find("CUDA")
    shapes = (1025, 4096), (1024, 4096), (16, 1025, 64)
    left, right, tokens = (View.dense(object(), "half", shape) for shape in shapes)
    for gpu in map(nvrtc.gpu_of, ("sm_87", "sm_90")):
        product.write(dense := Kernel(gpu, "half", 1025 * 1024, Chain()), left, right, 0, Window())
        attention.write(mixing := Kernel(gpu, "half", 1025 * 1024, Chain()), tokens, tokens, tokens, Chain())
        assert all(b".nv.info" in nvrtc.compiled(each.source, gpu.arch) for each in (dense, mixing))
        print("wgmma" in dense.source.replace(product._LOOP, ""))
"""


def simulated(kiln, case, fault=""):
    script = _SIMULATED.format(fault=fault).replace("\n    ", "\n") + LAYERS
    return json.loads(kiln.python(script, "simulator", "orin", case, DEV="CPU", PARALLEL="0"))


@needs_cxx
@pytest.mark.slow
@pytest.mark.parametrize("case", KERNELS)
def test_layers_become_our_kernels_and_agree_with_onnxruntime(kiln, case):
    assert simulated(kiln, case)[f"{case} float16"] == KERNELS[case]


@needs_cxx
def test_the_simulator_feels_a_copy_that_is_not_awaited(kiln):
    with pytest.raises(AssertionError, match="is off by nan"):
        simulated(kiln, "dense", "product._LOOP = product._LOOP.replace('AHEAD - 1', 'AHEAD')")


@needs_nvrtc
def test_an_orin_gets_a_form_without_hoppers_instructions(kiln):
    assert kiln.python(_COMPILED).split() == ["False", "True"]


@given(st.data())
def test_a_view_finds_the_elements_that_numpy_does(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4))
    array, view = np.arange(np.prod(shape)).reshape(shape), View.dense(None, "half", shape)
    order = data.draw(st.permutations(range(len(shape))))
    array, view = array.transpose(order), view.permuted(order)
    start, step = data.draw(st.integers(0, len(array) - 1)), data.draw(st.integers(1, 2))
    array, view = array[start::step], view.cut(0, start, len(array[start::step]), step)
    side = data.draw(st.sampled_from([side for side in range(1, array.size + 1) if array.size % side == 0]))
    array, reshaped = array.reshape(side, 1, -1), view.reshaped((side, 1, array.size // side))
    for each in filter(None, (view, reshaped)):
        found = each.offset + eval(place("index", each.axes).replace("/", "//"), {"index": np.arange(array.size)})
        assert np.array_equal(np.broadcast_to(found, array.size), array.ravel())
