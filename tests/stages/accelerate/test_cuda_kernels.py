"""Our CUDA kernels without a GPU: their source runs in a simulator, and NVRTC compiles it."""

import json
import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.accelerate.cuda import attention, copy_engine, tiles
from stages.accelerate.cuda.elementwise import Chain
from stages.accelerate.cuda.kernel import Gpu, Kernel
from stages.accelerate.cuda.views import View, place
from tests.support.cuda_cases import KERNELS, LAYERS
from tests.support.devices import needs_cxx, needs_nvrtc

_GPUS = [Gpu("sm_87", False, 48 << 10), Gpu("sm_90a", True, 48 << 10), Gpu("sm_90a", True, 227 << 10)]
_SEEDED = settings(derandomize=True, max_examples=100, database=None, deadline=None)
_SIMULATED = """
    import pathlib, os
    from modelkiln_runtime.run import host
    os.environ["CC"] = host.write_clang_shim(pathlib.Path.cwd())
    from stages.accelerate.cuda import product
    {fault}
"""
_COMPILED = """
    from stages.accelerate.cuda import attention, copy_engine, nvrtc, product, tiles
    from stages.accelerate.cuda.elementwise import Chain
    from stages.accelerate.cuda.kernel import Kernel
    from stages.accelerate.cuda.views import View
    from stages.accelerate.cuda.window import Window
    from stages.emulate import compilers

    compilers.find("CUDA")
    copy_engine.encoded = lambda *_: [0] * 32  # only a driver can make a map
    shapes = (1025, 4096), (1024, 4096), (16, 1025, 64)
    left, right, tokens = (View.dense(object(), "half", shape) for shape in shapes)
    for gpu in map(nvrtc.gpu_of, ("sm_87", "sm_90")):
        product.write(dense := Kernel(gpu, "half", 1025 * 1024, Chain()), left, right, 0, Window())
        attention.write(mixing := Kernel(gpu, "half", 1025 * 1024, Chain()), tokens, tokens, tokens, Chain())
        assert all(b".nv.info" in nvrtc.compiled(each.source, gpu.arch) for each in (dense, mixing))
        print(*(word in dense.source + mixing.source for word in ("wgmma.mma", "cp.async.bulk")))
"""


def simulated(kiln, case, fault=""):
    script = _SIMULATED.format(fault=fault).replace("\n    ", "\n") + LAYERS
    return json.loads(kiln.python(script, "simulator", "orin", case, DEV="CPU", PARALLEL="0"))


@needs_cxx
@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in KERNELS if case != "long"])  # that one takes a GPU
def test_layers_become_our_kernels_and_agree_with_onnxruntime(kiln, case):
    assert simulated(kiln, case)[f"{case} float16"] == sorted(KERNELS[case])


@needs_cxx
def test_the_simulator_feels_a_copy_that_is_not_awaited(kiln):
    with pytest.raises(AssertionError, match="is off by nan"):
        simulated(kiln, "dense", "product._THREADS_COPY = product._THREADS_COPY.replace('AHEAD - 1', 'AHEAD')")


@needs_nvrtc
def test_an_orin_gets_a_form_without_hoppers_instructions(kiln):
    assert kiln.python(_COMPILED).split() == ["False", "False", "True", "True"]


def sizes(bits):
    """Each order of magnitude up to 2 ** bits is as likely as any other."""
    return st.integers(0, bits).flatmap(lambda power: st.integers((1 << power) // 2 + 1, 1 << power))


@pytest.mark.parametrize("gpu", _GPUS, ids=["orin", "hopper", "roomy_hopper"])
@settings(_SEEDED, max_examples=30)
@given(st.builds(tiles.Problem, sizes(6), sizes(13), sizes(11), sizes(12), st.booleans(), st.booleans()))
def test_a_product_of_any_size_has_tilings_and_all_fit_the_gpu(gpu, problem):
    assert tiles.best(problem, gpu)
    for tiling in tiles.candidates(problem, gpu):
        steps, ahead = tiling.steps(problem), tiling.ahead(problem)
        assert tiling.threads <= 1024 and tiling.shared_bytes <= gpu.shared
        still_read = tiling.by_warpgroups and not tiling.by_engine
        assert 1 <= ahead <= steps and (steps <= tiling.stages or ahead + still_read < tiling.stages)
        assert not tiling.by_engine or steps * 8 * tiling.slices * tiling.peers == problem.chunks
        assert gpu.is_hopper or (tiling.peers == 1 and not tiling.by_warpgroups)


@pytest.mark.parametrize("gpu", _GPUS, ids=["orin", "hopper", "roomy_hopper"])
@_SEEDED
@given(sizes(8), sizes(12), sizes(12), st.just((64, 64)) | st.tuples(*[st.sampled_from(range(8, 129, 8))] * 2))
def test_attention_of_any_size_is_divided_so_that_it_fits_the_gpu(gpu, heads, queries, keys, depths):
    shapes = (queries, depths[0]), (keys, depths[0]), (keys, depths[1])
    kernel = Kernel(gpu, "half", heads * queries * depths[1], Chain())
    with mock.patch.object(copy_engine, "encoded", return_value=[]):
        attention.write(kernel, *(View.dense(object(), "half", (heads, *shape)) for shape in shapes), Chain())
    macros = re.findall(r"#define (\w+) (-?\d+)\n", kernel.source)
    found = SimpleNamespace(**{name: int(number) for name, number in macros})
    assert 32 <= kernel.threads <= 1024 and gpu.shared >= found.SHARED
    assert 1 <= found.AHEAD <= found.STEPS and (found.STEPS <= found.STAGES or found.AHEAD < found.STAGES)
    assert found.STEP_KEYS in range(16, 257, 16) and keys <= found.STEPS * found.SLICES * found.STEP_KEYS
    assert kernel.grid[0] * found.WARPS * 16 >= queries and kernel.grid[1] == heads


@_SEEDED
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
