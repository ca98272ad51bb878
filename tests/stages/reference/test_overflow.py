"""An overflow never widens a tolerance, and is named by its node. NumPy plays the artifact."""

import numpy as np
import pytest

from stages.protocol.validate import OwnTolerance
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


@pytest.mark.parametrize(
    ("nodes", "right"),
    [
        ("[total] t = ReduceSum(x)  y = Div(x, t)", lambda x: x / x.sum()),
        ("[total] t = ReduceSum(x)  s = Mul(t, t)  r = Sqrt(s)  y = Div(x, r)", lambda x: x / x.sum()),
        ("[total] s = Mul(x, x)  r = Sqrt(s)  q = Min(s, r)  u = Mul(s, x)  y = Div(q, u)", lambda x: 1 / x / x),
    ],
)
@pytest.mark.parametrize("declared", ["float16", "float"])
def test_a_driving_model_that_overflows_is_refused_though_the_unit_hides_it(tmp_path, declared, nodes, right):
    judge = Judge(tmp_path, f"g ({declared}[1,32] x) => ({declared}[1,32] y) {{ {nodes} }}", ranges={"x": (3e3, 4e3)})
    driving, words = OwnTolerance(driving=True), r"overflow: with .* float16 overflows in the \w+ named total"
    judge.refuses(right, words, ParityTolerance(HALF, driving, half_range=True))
    judge.passes(right, ParityTolerance(HALF, half_range=True))
    judge.passes(right, ParityTolerance(HALF, OwnTolerance(driving=True, widened=True)))
    if declared == "float16":
        judge.refuses(right, words, ParityTolerance(DECLARED, driving))
    else:
        judge.passes(right, ParityTolerance(HALF, driving))  # as with TF32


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


@pytest.mark.slow
def test_integers_stay_within_what_the_graphs_floats_hold(tmp_path):
    text = """g (int64[4] t) => (float16[4] y) {
        f = Cast<to = 1>(t)  angle = Mul(f, rate)  wave = Sin(angle)  h = Cast<to = 10>(wave)  y = Mul(h, w) }"""
    rate, w = np.float32([1, 0.27, 0.07, 0.02]), normal(4, dtype="f2")
    judge = Judge(tmp_path, text, {"rate": rate, "w": w})
    assert 100 < max(sample.inputs["t"].max() for sample in judge.expectations.samples) <= 2048
    judge.passes(lambda t: np.sin(t * rate.astype("f8")).astype("f2") * w)
    judge.refuses(lambda t: np.sin(t % 256 * rate).astype("f2") * w, "large integers")
