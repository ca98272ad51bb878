"""Each kernel is timed, whether a tinygrad batches kernels as it loads a JIT or in the pickle."""

import os
import subprocess
import sys

import pytest

from stages.protocol.validate import Launch
from stages.validate import timing
from tests.support import trees
from tests.support.kiln import ROOT

SCRIPT = """
import gc, pickle
from types import SimpleNamespace
from stages.process.tinygrad_settings import adapt_environment
adapt_environment()
import numpy as np
from tinygrad import Tensor, TinyJit
from modelkiln_runtime.format import memory
from modelkiln_runtime.format.interface import TensorSpec
from modelkiln_runtime.format.signature import HOST, Argument, Signature
from modelkiln_runtime.run.unit import Unit
from stages import capabilities
from stages.tools.inspection.weights import fingerprint, fingerprints_of

signature = Signature("step", {"x": Argument((4, 4), "float32", HOST)}, {"y": TensorSpec((4,), "float32")})
tools, ones = SimpleNamespace(device="CPU", warp_device="CPU"), {"x": np.ones((4, 4), "f4")}
weights = Tensor(values := np.full((4, 4), 2, "f4")).realize()
jit = TinyJit(lambda x: ((x.to("CPU") @ weights).contiguous() @ weights).contiguous().sum(0).realize())
for _ in range(2):
    Unit(jit, signature, tools).run(ones)
pickled, jit, weights = pickle.dumps(jit), None, None  # an older tinygrad would give both copies one result
gc.collect()
unit = Unit(pickle.loads(pickled), signature, tools)
launches = capabilities.list_buffers(unit.jit)
found = [sum((fingerprints_of(memory.read(each)) for each in given), []) for given in launches]
assert [fingerprint(values) in each for each in found] == [True, True, False]
unit.run(ones)
assert [ms > 0 for ms in capabilities.time_kernels(unit)] == [True] * 3
assert all(launch.operations and launch.bytes_moved for launch in capabilities.list_launches(unit.jit))
assert unit.run({"x": 2 * ones["x"]})["y"].tolist() == [512] * 4
"""


@pytest.mark.parametrize("version", ["0.11.0", "0.13.0"])
def test_batched_kernels_are_timed_and_traced_to_their_weights(version, plain_tinygrad):
    paths = os.pathsep.join(map(str, (trees.released(version), ROOT)))
    environment = os.environ | plain_tinygrad | {"PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True, timeout=300)


@pytest.mark.parametrize("times, is_said", [((9, 1, 1), True), ((3, 2, 2), False), ((0.9, 0.1), False), ((9,), False)])
def test_a_build_says_when_one_kernel_takes_most_of_a_call(monkeypatch, times, is_said):
    monkeypatch.setattr(timing.channel, "note", (notes := []).append)
    timing.note_heaviest([Launch(f"r_{number}", ms=ms) for number, ms in enumerate(times)])
    assert ["r_0, with 9 of 11 ms" in note for note in notes] == [True] * is_said
