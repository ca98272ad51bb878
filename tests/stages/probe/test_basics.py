"""Faults of a tinygrad that no sample of a model, and no call of validation's own, need bring out."""

import functools
from types import SimpleNamespace

import pytest
from tinygrad import Tensor, TinyJit
from tinygrad.device import Buffer

from modelkiln_runtime.check import basics
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import memory, weights
from modelkiln_runtime.run import buffers
from modelkiln_runtime.run.unit import Unit
from stages.probe import network, trial
from stages.protocol.failures import StageFailed
from stages.toolchain import operators

CPU = SimpleNamespace(device="CPU", warp_device="CPU")


@pytest.fixture(autouse=True)
def _compiler(monkeypatch, plain_tinygrad):
    monkeypatch.setenv("CC", plain_tinygrad["CC"])


def test_an_honest_tinygrad_passes():
    assert not any(check("CPU") for check in basics.CHECKS.values())


@pytest.mark.parametrize(
    ("method", "faulty", "operator"),
    [
        ("softmax", lambda x, axis: x.exp() / x.exp().sum(axis, keepdim=True), "Softmax"),
        ("square", lambda x: (x * x).half().contiguous().float(), "LayerNormalization"),
        ("exp", lambda x, exp=Tensor.exp: exp((x < -104).where(-x, x)), "Elu"),
    ],
)
def test_an_operator_that_fails_only_on_large_values_is_caught(monkeypatch, method, faulty, operator):
    monkeypatch.setattr(Tensor, method, faulty)
    assert f"in float32, {operator} gives" in basics.large_values("float32", "CPU")


def test_an_old_tinygrad_s_norm_is_computed_in_float32():
    def norm(x):
        return (x * (x * x).contiguous().mean().rsqrt(),)

    x = Tensor([-400.0, 400.0], device="CPU").half()
    assert (norm(x)[0].tolist(), operators._in_float32(norm)(x)[0].tolist()) == ([0, 0], [-1, 1])


def test_an_output_that_numpy_reads_only_once_is_caught(monkeypatch):
    read = functools.cache(Tensor.numpy)
    monkeypatch.setattr(Tensor, "numpy", lambda self: read(self))
    assert "newest output" in basics.calls_of_a_fork("CPU")


def test_queues_of_zeros_that_share_their_memory_are_caught(monkeypatch):
    zeros = Tensor.zeros(4, device="CPU").contiguous().realize()
    monkeypatch.setattr(Tensor, "zeros", lambda *_, **__: zeros)
    assert "share their memory" in basics.calls_of_a_fork("CPU")


def test_a_softplus_whose_exp_overflows_is_caught(monkeypatch):
    monkeypatch.setitem(operators._table(), "Softplus", lambda x: (1 + x.exp()).log())
    assert "Softplus gives inf" in basics.large_values("float32", "CPU")


def test_a_norm_that_ignores_its_epsilon_is_caught(monkeypatch):
    norm = operators.function("InstanceNormalization", "", 20)
    monkeypatch.setitem(operators._table(), "InstanceNormalization", lambda *inputs, epsilon: norm(*inputs))
    assert "InstanceNormalization does not use" in basics.faint_values("CPU")


def test_a_weight_that_is_lost_since_it_begins_with_zeros_is_caught(monkeypatch):
    def load(*arguments):
        if not any(memory.read(buffer := Buffer(*arguments))[:256]):
            memory.write(buffer, bytes(buffer.nbytes))
        return buffer

    monkeypatch.setattr(weights, "_upload_and_release", lambda make, *arguments: load(*arguments))
    assert "mostly zero" in basics.pruned_weights("CPU")


def test_zeros_that_are_never_written_are_caught(monkeypatch):
    monkeypatch.setattr(Tensor, "zeros", lambda *shape, dtype, device: buffers.empty(shape, dtype, device))
    assert "in its memory before" in basics.memory_of_a_fork("CPU")


def test_a_camera_s_buffer_that_is_copied_once_is_caught(monkeypatch):
    monkeypatch.setattr(Tensor, "from_blob", lambda *a, sound=Tensor.from_blob, **k: sound(*a, **k).clone())
    assert "camera's buffer" in basics.memory_of_a_fork("CPU")


def test_the_probe_refuses_a_tinygrad_that_fails_one_unless_the_target_says_otherwise(monkeypatch):
    monkeypatch.setattr(trial, "_in_a_child", lambda work: work())
    monkeypatch.setattr(trial, "open_toolchain", lambda *_: None)
    monkeypatch.setattr(basics, "CHECKS", {"large values in float16": lambda device: f"wrong on {device}"})
    trial.check_basics(SimpleNamespace(tools=CPU), None, tries_large_values=False)
    with pytest.raises(KilnError, match=r"wrong on CPU: build with another commit.*WITHOUT: large values"):
        trial.check_basics(SimpleNamespace(tools=CPU), None, tries_large_values=True)


def test_a_jit_that_keeps_a_buffer_from_each_call_is_caught(monkeypatch):
    monkeypatch.setattr(trial, "SEGMENT", 200)
    jit, kept = TinyJit(network.chain("CPU", 1).build({})), []

    def leaking(x):
        kept.append(memory.allocate("CPU", x.nbytes()))
        return jit(x=x)

    trial._replay_without_a_leak(Unit(jit, network.CHAIN, CPU), 1)
    with pytest.raises(StageFailed, match="more bytes of the device"):
        trial._replay_without_a_leak(Unit(leaking, network.CHAIN, CPU), 1)
