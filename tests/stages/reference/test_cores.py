"""A reference's runs share the machine's cores, and their results do not depend on them."""

import functools
import tempfile
import threading
import time

import onnx
import pytest

from modelkiln_runtime.format.manifest import Coverage
from stages.protocol.messages import Progress
from stages.reference import cores
from stages.reference.coverage import Watch
from stages.reference.network import Noise, Reference
from stages.reference.noise import Rounding
from tests.stages.reference.test_tolerances import Judge, normal

LARGE = 1 << 30


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def with_cores(count):
        monkeypatch.setattr(cores, "cores", lambda: count)
        monkeypatch.setattr(cores, "_threads", functools.cache(cores._Threads))

    monkeypatch.setenv("MODELKILN_MEMORY_MIB", "65536")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return with_cores


def test_every_core_is_used_and_progress_is_shown(machine, monkeypatch):
    machine(4)
    monkeypatch.setattr(cores.channel, "send", (events := []).append)
    monkeypatch.setattr(cores.channel, "_last_progress", 0)
    together = threading.Barrier(4, timeout=30)
    runs = [lambda number=number: together.wait() * 0 + number for number in range(8)]
    assert list(cores.results(runs, LARGE, "runs")) == list(range(8))
    assert events[0] == Progress(0, 8, "runs")


def test_cores_that_another_step_has_taken_are_left_to_it(machine):
    machine(4)
    running = set()

    def run():
        running.add(threading.get_ident())
        time.sleep(0.02)
        count = len(running)
        running.remove(threading.get_ident())
        return count

    with cores._spare_core(), cores._spare_core():
        assert max(cores.results([run] * 12, LARGE, "runs")) <= 2


def test_the_reference_is_the_same_on_any_number_of_cores(machine, monkeypatch, tmp_path):
    text = "g (float16[40,16] x) => (float16[40,50] a, int64[40,1] y) { a = MatMul(x, w)  y = ArgMax<axis = 1>(a) }"
    monkeypatch.setattr(cores, "_SMALLEST_SHARED", 0)
    for count in (1, 5):
        machine(count)
        Judge(tmp_path / str(count), text, {"w": normal(16, 50, dtype="f2")})
    assert (tmp_path / "1/expected.npz").read_bytes() == (tmp_path / "5/expected.npz").read_bytes()


def test_coverage_is_the_same_on_any_number_of_cores(machine, monkeypatch, tmp_path):
    text = """g (float[1,8] x) => (float[1,8] y) {
        a = MatMul(x, w)  on = Relu(a)  b = MatMul(on, w)  lost = MatMul(x, faint)  y = Add(b, lost)
    }"""
    samples = Judge(tmp_path, text, {"w": normal(8, 8), "faint": normal(8, 8) * 0}).expectations.samples
    monkeypatch.setattr(cores, "_SMALLEST_SHARED", 0)
    for count in (1, 5):
        machine(count)
        (watch := Watch(Reference(tmp_path))).begin(samples)
        assert watch.coverage(samples) == Coverage(8, 8, 3, 2, ("the MatMul that gives lost",))


@pytest.mark.parametrize("opset", [8, 9])
def test_an_old_opset_is_shaken_too(tmp_path, opset):
    header = f'<ir_version: 4, opset_import: ["": {opset}]>'
    onnx.save(
        onnx.parser.parse_model(header + "g (float[9] x) => (float[9] y) { y = Exp(x) }"), tmp_path / "model.onnx"
    )
    reference, inputs = Reference(tmp_path), {"x": normal(9)}
    first, second, again = (reference(inputs, Noise(Rounding.HALF, 8), draw)["y"].tolist() for draw in (0, 1, 0))
    assert first == again != second
    assert reference(inputs, Noise(Rounding.HALF))["y"] == pytest.approx(reference(inputs)["y"], rel=0.01)
