"""Tiled CPU kernels against tinygrad's own, and the options for GPUs in its emulator."""

import itertools
import random

import numpy as np
import pytest
from tinygrad import Device, Tensor
from tinygrad.helpers import Context
from tinygrad.uop import Ops

from stages.accelerate import patches, search
from stages.accelerate.kernels.cpu.cpu_tiling import Tiling, VectorUnit, ranked_tilings
from stages.accelerate.kernels.hook import Chooser, choosing, lower, with_options
from stages.accelerate.kernels.loop_nest import read_nest, simplify


def channels_last(image):
    return image.permute(0, 3, 1, 2)


# Each is a function, and its arguments' shapes with a dtype where that is not float32. No tile divides these sizes.
KERNELS = {
    "product": (lambda a, b, c: (a @ b.float() + c).gelu(), [(13, 9), (9, 21, "float16"), (21,)]),
    "rows by rows": (lambda a, b: a @ b.T, [(7, 24), (5, 24)]),
    "padded window": (
        lambda a, b: channels_last(a).conv2d(b, groups=10, padding=(2, 1, 0, 2), stride=(2, 1)).permute(0, 2, 3, 1),
        [(1, 7, 11, 10), (10, 1, 3, 5)],
    ),
    "maximum": (lambda a: a.pad((1, 2), value=-1).max(0), [(5, 19)]),
    "two reductions": (lambda a, b: a.sum(0) * b.max(0), [(16, 11), (3, 11)]),
    "concatenation": (lambda a, b: a.cat(b.float(), dim=1).pad((0, 0, 1, 1)).T, [(9, 11), (9, 6, "uint8")]),
    "gather": (lambda a, b: a[b.cast("int32") % 23 - 3], [(17, "uint8"), (3, 19, "uint8")]),
    "truth": (lambda a, b: ((a > 0) ^ (b > 99)).where(a.abs().sqrt().round(), b // 7) > 0.5, [(21,), (21, "int64")]),
    "any": (lambda a: (a > 1).any(0), [(3, 18)]),
    "integers": (lambda a, b: ((a * 3 - b) // 5 + (a << 2) % 7).cast("int16"), [(2, 19, "int32"), (19, "int32")]),
}


@pytest.fixture(scope="module", autouse=True)
def compiler(plain_tinygrad):
    patches.CACHE_FILE.set(plain_tinygrad["CACHEDB"])
    with pytest.MonkeyPatch.context() as patch, Context(PARALLEL=0):
        patch.setenv("CC", plain_tinygrad["CC"])
        yield


def tensor(generator, *shape):
    if isinstance(shape[-1], str) and "int" in shape[-1]:
        return Tensor(generator.integers(-200, 200, shape[:-1]).astype(shape[-1])).realize()
    dtype, shape = (shape[-1], shape[:-1]) if isinstance(shape[-1], str) else ("float32", shape)
    return Tensor(generator.standard_normal(shape).astype(dtype)).realize()


def random_tiling(nest, chance):
    axes = range(len(nest.sizes))
    while True:
        tiles = [chance.choice((1, 2, 3) if axis in nest.outputs else (1, nest.sizes[axis])) for axis in axes]
        tiling = Tiling(
            tuple(chance.sample(axes, len(axes))), tuple(tiles), chance.choice(axes), chance.choice((4, 8, 16))
        )
        if tiling.fits(nest) and np.prod(tiles) <= 30:
            return tiling


def with_tiling(compute, pick):
    """The result, and the source of the kernels."""
    sources = []

    def choose(tree, renderer):
        return with_options(tree, pick(read_nest(simplify(tree, renderer))))

    def lower_and_note(tree, renderer):
        sources.append((program := lower(tree, renderer)).src[2].arg)
        return program

    with choosing(choose, lower_and_note):
        return compute().numpy(), sources


def check_random_tilings(name, count):
    function, shapes = KERNELS[name]
    generator, chance = np.random.default_rng(0), random.Random(count)
    arguments = [tensor(generator, *shape) for shape in shapes]
    expected, sources = function(*arguments).numpy(), []
    for _ in range(count):
        found, written = with_tiling(lambda: function(*arguments), lambda nest: random_tiling(nest, chance))
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, err_msg="\n".join(written))
        sources += written
    assert sources and all("*restrict" in source for source in sources), "tinygrad's renderer took over"


@pytest.mark.parametrize("name", KERNELS)
def test_any_tiling_computes_what_tinygrad_does(name):
    check_random_tilings(name, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_many_more_tilings_do(name):
    check_random_tilings(name, 15)


@pytest.mark.parametrize("start, count, is_whole", [(8, 32, True), (4, 32, False), (8, 28, False)])
def test_a_vector_that_wraps_around_its_buffer_is_loaded_whole_only_if_it_is_aligned(start, count, is_whole):
    row = Tensor(values := np.arange(32, dtype=np.float32)).realize()
    found, (source,) = with_tiling(
        lambda: row.repeat(2)[start : start + count] + 1, lambda nest: Tiling((0,), (1,), 0, 8)
    )
    np.testing.assert_array_equal(found, np.tile(values, 2)[start : start + count] + 1)
    assert ("*(float_x8 *)(data1" in source) == is_whole


def test_the_short_exponential_is_accurate_and_keeps_its_limits():
    powers = np.concatenate([np.linspace(-126, 127, 100_003), [-np.inf, -200, 0, 128, 1e30, np.inf, np.nan]])
    powers = powers.astype(np.float32)
    with choosing(Chooser().choose):
        found = Tensor(powers).exp2().numpy()
    np.testing.assert_allclose(found[:-7], np.exp2(powers[:-7].astype(np.float64)), rtol=3e-7)
    np.testing.assert_array_equal(found[-7:], [0, 0, 1, np.inf, np.inf, np.inf, np.nan])


def test_a_kernel_that_the_vector_writer_does_not_know_is_left_to_tinygrad():
    halves = Tensor(np.arange(24, dtype=np.float16)).realize()
    found, sources = with_tiling(lambda: halves * halves, lambda nest: Tiling((0,), (1,), 0, 8))
    np.testing.assert_array_equal(found, np.arange(24) ** 2)
    assert "*restrict" not in sources[0]


def test_an_update_in_place_is_not_tiled_since_overlapping_tiles_would_repeat_it():
    counts = Tensor(np.zeros(13, np.float32)).realize()
    with choosing(Chooser().choose):
        np.testing.assert_array_equal(counts.assign(counts + 1).numpy(), np.ones(13))


def only_kernel(result):
    (tree,) = [call.src[0] for call in result.schedule_linear().src if call.src[0].op is Ops.SINK]
    return tree


@pytest.mark.parametrize("unit", [VectorUnit(4, 32), VectorUnit(8, 16), VectorUnit(16, 32)])
def test_a_products_tile_fills_the_registers_without_spilling(unit):
    tree = only_kernel(Tensor.empty(240, 100) @ Tensor.empty(100, 192))
    best = ranked_tilings(read_nest(simplify(tree, Device["CPU"].renderer)), unit)[0]
    assert (best.vector, best.lanes) == (1, unit.lanes)
    assert unit.registers // 2 <= np.prod(best.tiles) <= unit.registers - 3


def test_a_tiling_that_would_count_part_of_a_sum_twice_does_not_fit():
    nest = read_nest(simplify(only_kernel(Tensor.empty(9, 20).sum(1)), Device["CPU"].renderer))
    assert Tiling((0, 1), (2, 1), 1, 4).fits(nest)
    assert not Tiling((0, 1), (2, 1), 1, 8).fits(nest)
    assert not Tiling((0, 1), (1, 3), 0, 8).fits(nest)


def test_the_search_never_picks_a_candidate_that_computes_something_else(monkeypatch):
    generator = np.random.default_rng(0)
    arguments = {"a": tensor(generator, 64, 256), "b": tensor(generator, 256, 64)}
    (kernel,) = search.kernels_of(lambda a, b: (a @ b).realize(), arguments)
    (cheat,) = search.kernels_of(lambda a, b: (a[:, :64] + b[:64]).realize(), arguments)
    planted = kernel.call.replace(src=(cheat.call.src[0], *kernel.call.src[1:]))
    monkeypatch.setattr(search, "compile_calls", lambda kernel, batch: {batch[0]: planted})
    assert search.search(kernel, seconds=0).options is None
    monkeypatch.setattr(search, "_tolerance", lambda kernel, expected: 1e9)
    assert search.search(kernel, seconds=0).options is not None, "the planted kernel is not even faster"


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_search_judges_a_small_value_by_its_own_error_and_takes_every_honest_candidate(dtype):
    generator = np.random.default_rng(0)
    a, b = generator.normal(size=(24, 512)), generator.normal(size=(512, 64))
    b[:, 5] /= 1000
    arguments = {"a": Tensor(a.astype(dtype)).realize(), "b": Tensor(b.astype(dtype)).realize()}
    (kernel,) = search.kernels_of(lambda a, b: (a @ b).relu().realize(), arguments)
    expected = search._result(kernel, kernel.call)
    allowed = search._tolerance(kernel, expected)
    np.testing.assert_array_equal(search._result(kernel, kernel.call), expected)
    calls = search.compile_calls(kernel, list(itertools.islice(search.alternatives(kernel), 4)))
    assert calls and all(search._agrees(kernel, call, expected, allowed) for call in calls.values())
    spoilt = expected.reshape(24, 64).copy()
    spoilt[:, 5] *= 1.1
    assert not search._agrees(kernel, kernel.call, spoilt.reshape(expected.shape), allowed)
