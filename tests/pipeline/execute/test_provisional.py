"""A run that met a passing fault serves its own build, and no later one, wherever it ran."""

import contextlib

import pytest

from modelkiln_runtime.format.manifest import unit_file
from stages.protocol.capabilities import PROVIDERS, WITHOUT
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.sharing import Cluster, key_of, machine
from tests.support.ssh_device import Device, bare_python

COMPILE = "compile:m:network"
MEETS_A_FAULT = """
from tinygrad.nn.onnx import OnnxRunner as _Runner
from stages.process.channel import channel as _channel

_call = _Runner.__call__
def _call_and_report(self, *args):
  if "outputs" in self.graph_outputs: _channel.provisional("the compiler timed out")
  return _call(self, *args)
_Runner.__call__ = _call_and_report
"""


@pytest.mark.slow
@pytest.mark.parametrize("place", ["here", "ssh", "cluster"])
def test_provisional_outputs_are_not_cached_pushed_or_fresh(tmp_path, place):
    kiln, arguments = machine(tmp_path / "a", MODELKILN_REMOTE=str(tmp_path / "remote")), [COMPILE]
    kiln.env["MODELKILN_PUSH"] = "1"
    fork = vendor_tinygrad(tmp_path / "fork", MEETS_A_FAULT)
    models, target = {"m": {"onnx": "m.onnx"}}, {"tinygrad": str(fork), "env": {WITHOUT: ",".join(PROVIDERS)}}
    kiln.registry(models, target="car", targets={"car": {"extends": "cpu", **target}})
    with contextlib.ExitStack() as stack:
        if place == "ssh":
            device = Device(tmp_path / "device", bare_python(tmp_path / "python", "numpy"), has_sshd=False)
            device.registry(kiln, models, target)
        if place == "cluster":
            pytest.importorskip("distributed")
            (cluster := stack.enter_context(Cluster(tmp_path))).join(kiln, arguments=("target=car", "-n", "1"))
            arguments.append(cluster.variable)
        assert "the compiler timed out; the next build runs this step again" in kiln.run(*arguments).output
        assert (kiln.build("m", "car") / unit_file("network")).stat().st_size
        assert "the compiler timed out" in kiln.run("why", COMPILE).output
        assert kiln.run(*arguments).built == {COMPILE}
    assert len([*tmp_path.rglob(f"steps/{key_of(kiln, 'prepare:m:network', 'car')}")]) == 2
    assert not [*tmp_path.rglob(f"steps/{key_of(kiln, COMPILE, 'car')}")]
