"""An overflow never widens a tolerance, and is named by its node. NumPy plays the artifact."""

import numpy as np
import pytest

from stages.reference.expected import DECLARED, HALF
from stages.validate.parity import ParityTolerance
from tests.stages.reference.test_tolerances import Judge, normal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the planted faults overflow
UNIT_LENGTH = """g ({type}[1,32] x) => ({type}[1,32] y) {{
    [square] s = Mul(x, x)  total = ReduceSum(s)  length = Sqrt(total)  y = Div(x, length) }}"""


def unit_length(x, dtype):
    x = x.astype(dtype)
    return x / np.sqrt((x * x).sum())


@pytest.mark.parametrize(("declared", "precision"), [("float16", DECLARED), ("float", HALF)])
@pytest.mark.parametrize(("most", "node"), [(600, "the Mul named square"), (200, "the ReduceSum that gives total")])
def test_zeros_from_an_overflow_are_refused_by_the_name_of_its_node(tmp_path, declared, precision, most, node):
    judge = Judge(tmp_path, UNIT_LENGTH.format(type=declared), ranges={"x": (most / 2, most)})
    tolerance = ParityTolerance(precision)
    judge.passes(lambda x: unit_length(x, "f4").astype("f2"), tolerance)
    judge.refuses(lambda x: unit_length(x, "f4") * 1.05, tolerance=tolerance)
    judge.refuses(lambda x: unit_length(x, "f2"), rf"float16 overflows in {node}, which reaches [\d.e+]+:", tolerance)


def test_values_that_float16_only_just_holds_have_their_usual_tolerance(tmp_path):
    judge = Judge(tmp_path, UNIT_LENGTH.format(type="float16"), ranges={"x": (40, 45)})
    assert not any(sample.overflows for sample in judge.expectations.samples)
    judge.passes(lambda x: unit_length(x, "f2"))
    judge.refuses(lambda x: unit_length(x, "f2") * 1.05)


def test_values_beyond_float16_are_still_rounded(tmp_path):
    text = "g (float[1,64] x) => (float[1,64] y) { a = Add(x, large)  y = Sub(a, large) }"
    judge = Judge(tmp_path, text, {"large": np.float32(2**20)}, {"x": (-1000, 1000)})
    judge.passes(lambda x: np.rint(x / 1024) * 1024, ParityTolerance(HALF))  # as TF32 would give it
    judge.refuses(lambda x: x + 30000, tolerance=ParityTolerance(HALF))


@pytest.mark.parametrize("masked", [-65504, -np.inf])
def test_a_masked_score_may_overflow(tmp_path, masked):
    text = "g (float16[1,8] x) => (float16[1,8] y) { scores = Add(x, mask)  y = Softmax(scores) }"
    judge = Judge(tmp_path, text, {"mask": np.float16([0] * 6 + [masked] * 2)})
    assert all(sample.allowed and not sample.overflows for sample in judge.expectations.samples)


def test_integers_stay_within_what_the_graphs_floats_hold(tmp_path):
    text = """g (int64[4] t) => (float16[4] y) {
        f = Cast<to = 1>(t)  angle = Mul(f, rate)  wave = Sin(angle)  h = Cast<to = 10>(wave)  y = Mul(h, w) }"""
    rate, w = np.float32([1, 0.27, 0.07, 0.02]), normal(4, dtype="f2")
    judge = Judge(tmp_path, text, {"rate": rate, "w": w})
    assert 100 < max(sample.inputs["t"].max() for sample in judge.expectations.samples) <= 2048
    judge.passes(lambda t: np.sin(t * rate.astype("f8")).astype("f2") * w)
    judge.refuses(lambda t: np.sin(t % 256 * rate).astype("f2") * w, "large integers")
