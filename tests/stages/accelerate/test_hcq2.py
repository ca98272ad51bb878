"""With HCQ2=1, tinygrad 0.14.0 packs the processor's calls into commands, as later trees do with every GPU's.

Such a pickle holds addresses of the process that made it, so no whole build can run under that setting.
"""

import os
import subprocess
import sys

import numpy as np
import pytest
from tinygrad import Tensor

from modelkiln_runtime.format import containers
from tests.support.kiln import ROOT

SCRIPT = """
import io, pickle, sys
from types import SimpleNamespace
import numpy as np, pytest
from tinygrad import Tensor, TinyJit
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import containers
from modelkiln_runtime.format.interface import TensorSpec
from modelkiln_runtime.format.signature import HOST, Argument, Signature
from modelkiln_runtime.run.unit import Unit
from stages import capabilities
from stages.compile import host_code

signature = Signature("step", {"x": Argument((4, 4), "float32", HOST)}, {"y": TensorSpec((4,), "float32")})
tools, ones = SimpleNamespace(device="CPU", warp_device="CPU"), {"x": np.ones((4, 4), "f4")}
weights = Tensor(np.full((4, 4), 2, "f4")).realize()

def captured():
    jit = TinyJit(lambda x: ((x.to("CPU") @ weights).contiguous() @ weights).contiguous().sum(0).realize())
    for _ in range(2):
        Unit(jit, signature, tools).run({"x": np.zeros((4, 4), "f4")})
    return Unit(pickle.loads(pickle.dumps(jit)), signature, tools)

plain = captured()
assert len(host_code.host_programs(plain.jit)) == 1 and capabilities.count_kernels(plain.jit) == 3
with pytest.raises(KilnError, match="all at once"):
    capabilities.time_kernels(plain)
with pytest.raises(KilnError, match="and not kept"):
    capabilities.write_sptg({"run": plain}, {}, io.BytesIO(), False)

capabilities.make_retargetable(plain.jit)
host_code.check_retargetable(plain.jit)
capabilities.retarget(plain.jit)
assert plain.run(ones)["y"].tolist() == [256] * 4

with capabilities.keeping_calls():
    kept, described = captured(), captured().jit
with open(sys.argv[1], "w+b") as file:
    capabilities.write_sptg({"run": kept}, {}, file, False)
    file.seek(0)
    capabilities.check_sptg(file, {"run": described})
    file.seek(0)
    rebuilt = containers.load(file, "sptg")["run"]
assert len(host_code.host_programs(rebuilt)) == 1 and capabilities.count_kernels(rebuilt) == 3
assert Unit(rebuilt, signature, tools).run(ones)["y"].tolist() == [256] * 4
"""


@pytest.mark.slow
def test_packed_calls_are_counted_retargeted_and_written_as_sptg(tmp_path, plain_tinygrad, monkeypatch):
    environment = os.environ | plain_tinygrad | {"HCQ2": "1", "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "file"], env=environment, check=True, timeout=300)
    monkeypatch.setenv("CC", plain_tinygrad["CC"])
    with (tmp_path / "file").open("rb") as file:  # it holds no command, so it loads without HCQ2 too
        run = containers.load(file, "sptg")["run"]
    assert run(x=Tensor(np.ones((4, 4), "f4"), device="NPY")).tolist() == [256] * 4
