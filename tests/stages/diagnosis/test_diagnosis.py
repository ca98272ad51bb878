"""After a failure, the node that is at fault is named."""

import random

import numpy as np
import pytest

from stages.protocol.diagnosis import Node, first_wrong
from tests.support.clips import road
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.small_onnx import write_graph

pytestmark = pytest.mark.slow

FAULTS = """
import ctypes as _ctypes
_elu = Tensor.elu
def _faulty(self, alpha=1.0):
  if alpha == 0.25: raise IndexError("tuple index out of range")
  if alpha == 0.125: _ctypes.string_at(0)
  if alpha == 2: return ((self - 0.02).abs() < 1e-7).where(0, _elu(self, alpha))  # a drive's pitch
  return _elu(self, alpha) * (1.01 if alpha == 0.5 else 1)
Tensor.elu = _faulty
"""


def write_network(kiln, alpha):
    """Its second Elu is the one to go wrong, and a branch passes that by."""
    text = f"""net (float[1,8] x) => (float[1,16] outputs) {{
        a = MatMul(x, w)
        b = Elu<alpha = 0.75>(a)
        [middle] c = Elu<alpha = {alpha}>(b)
        doubled = Add(w, w)
        d = MatMul(c, doubled)
        e = Relu(a)
        outputs = Concat<axis = 1>(e, d)
    }}"""
    write_graph(kiln.folder / "net.onnx", text, {"w": np.random.default_rng(0).normal(size=(8, 8)).astype("f")})


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    return str(vendor_tinygrad(tmp_path_factory.mktemp("fork"), FAULTS))


@pytest.mark.parametrize(
    ("alpha", "cause", "finding"),
    [
        (0.5, "parity: outputs[", "diverges is the Elu (alpha=0.5) named middle. The prepared graph is right"),
        (0.25, "IndexError: tuple index", "tinygrad cannot compile is the Elu (alpha=0.25) named middle"),
        (0.125, "SIGSEGV", "cannot compile is the Elu (alpha=0.125) named middle"),
    ],
)
def test_the_node_that_tinygrad_gets_wrong_is_named(kiln, fork, alpha, cause, finding):
    write_network(kiln, alpha)
    kiln.registry({"m": {"onnx": "net.onnx"}}, targets={"cpu": {"tinygrad": fork}})
    output = " ".join(kiln.fail(MODELKILN_DIAGNOSE="1").output.split())
    assert cause in output and finding in output
    assert finding in " ".join(kiln.run("why").output.split())
    assert not kiln.release("m").exists()


@pytest.mark.parametrize(
    ("keys", "task"), [({}, "drive"), ({"exports": ["dmonitoring"], "exports_only": True}, "export_dmonitoring")]
)
def test_a_node_that_goes_wrong_only_on_the_footage_is_named(kiln, fork, keys, task):
    text = """driver (uint8[1,96] input_img, float[1,3] calib) => (float[1,99] outputs) {
        pixels = Cast<to = 1>(input_img)
        angles = Elu<alpha = 2.0>(calib)
        outputs = Concat<axis = 1>(pixels, angles)
    }"""
    write_graph(kiln.folder / "dmonitoring.onnx", text)
    road().save(kiln.folder / "road.png")
    model = {"onnx": "dmonitoring.onnx", "model_size": "12x8", "cameras": ["64x48"], "footage": "road.png"}
    result = kiln.registry({"m": model | keys}, targets={"cpu": {"tinygrad": fork}}).fail(MODELKILN_DIAGNOSE="1")
    assert result.failed == {f"validate:m:{task}"}
    assert "diverges is the Elu (alpha=2) that gives angles. The prepared graph is right" in " ".join(
        result.output.split()
    )


def test_a_fault_of_our_own_preparation_is_owned_up_to(kiln, tmp_path):
    kiln.own_code(tmp_path / "code")
    with (kiln.code / "stages/prepare/fold.py").open("a") as file:
        file.write('_ARITHMETIC["Add"] = np.multiply\nassert _ARITHMETIC\n')
    # With an activation in the graph, `prepare` would find the fault by itself.
    text = "net (float[1,8] x) => (float[1,8] y) { doubled = Add(w, w) d = MatMul(x, doubled) y = Neg(d) }"
    write_graph(kiln.folder / "net.onnx", text, {"w": np.random.default_rng(0).normal(size=(8, 8)).astype("f")})
    kiln.registry({"m": {"onnx": "net.onnx"}}, targets={"cpu": {"optimize": True}})
    output = " ".join(kiln.fail(MODELKILN_DIAGNOSE="1").output.split())
    assert "diverges is the MatMul that gives d. modelkiln's preparation of the graph did it" in output


@pytest.mark.parametrize("seed", range(20))
def test_the_bisection_finds_the_origin_of_a_fault_in_few_tries(seed):
    draw, nodes = random.Random(seed), {"0": Node("", ("x",), True)}
    for number in range(1, 300):
        nodes[f"weight {number}"] = Node("", (), draw.random() < 0.5)
        nodes[str(number)] = Node("", (str(number - 1), str(draw.randrange(number)), f"weight {number}"), True)
    origin, tried = draw.randrange(300), []

    def is_wrong(value):
        tried.append(value)
        if value.isdigit() and int(value) != origin and int(value) % 7 == 0:
            return None
        return value.isdigit() and int(value) >= origin

    assert first_wrong(nodes, is_wrong) == str(origin)
    assert len(tried) <= 16
    assert first_wrong(nodes, lambda value: False) is None
