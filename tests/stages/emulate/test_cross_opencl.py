"""OpenCL on the host, against Mesa's own implementation of it."""

import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import tinygrad.device
from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.engine import realize
from tinygrad.helpers import Context
from tinygrad.uop import Ops

from modelkiln_runtime.errors import KilnError
from stages.emulate import fake_device, opencl, opencl_device
from tests.support import opencl_kernels
from tests.support.devices import arm64_python, needs_qemu, needs_rusticl, rusticl_python
from tests.support.opencl_kernels import GROUPS, SIZE, SOURCES, arguments

# With no tinygrad and no clang, which qemu would be slow to run.
ON_ARM64 = """
import array, ctypes, mmap, sys
code, data = (sys.stdin.buffer.read(size) for size in (int(sys.argv[1]), -1))
memory = mmap.mmap(-1, 1 << 21, prot=7)
start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
memory[: len(code)], memory[0x11000 : 0x11000 + len(data)] = code, data
launch = array.array("q", [0, 0, 0, start + 0x20000, *map(int, sys.argv[2:]), start + 0x10000, start + 0x11000])
ctypes.CFUNCTYPE(None, ctypes.c_void_p)(start)(launch.buffer_info()[0])
sys.stdout.buffer.write(memory[0x10000 : 0x10000 + len(data)])
"""


def on_the_host(name, source=None):
    arrays = arguments(name)
    textures = [opencl.Texture(6, 8, each.strides[0], each.itemsize) if each.ndim == 3 else None for each in arrays]
    with Context(CCACHE=0):
        opencl.HostKernel(source or SOURCES[name], textures, 0)(GROUPS, SIZE, [each.ctypes.data for each in arrays])
    return arrays[0]


@needs_rusticl
def test_textures_and_barriers_work_as_on_rusticl(tmp_path):
    command = [rusticl_python(tmp_path / "rusticl"), "-P", opencl_kernels.__file__, tmp_path / "right.npz"]
    subprocess.run(command, check=True, env={"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)})
    with np.load(tmp_path / "right.npz") as right:
        for name in SOURCES:
            np.testing.assert_allclose(on_the_host(name), right[name], rtol=1e-5, atol=1e-5)


def test_a_lost_barrier_changes_the_result():
    lost = SOURCES["barriers"].replace("barrier(CLK_LOCAL_MEM_FENCE);", "", 1)
    assert not np.allclose(on_the_host("barriers", lost), on_the_host("barriers"))


def test_opencl_that_is_not_provided_for_is_an_error_and_not_a_guess():
    with pytest.raises(KilnError, match=r"CLK_FILTER_LINEAR.*build it on the device"):
        on_the_host("textures", SOURCES["textures"].replace("NEAREST", "LINEAR"))


@needs_qemu
def test_threads_take_turns_on_arm64_too():
    code = opencl.machine_code(opencl.host_source(SOURCES["barriers"], [None, None], 0), "arm64")
    command = [*arm64_python(), "-I", "-c", ON_ARM64, *map(str, (len(code), *GROUPS, *SIZE))]
    found = subprocess.check_output(command, input=code + arguments("barriers")[1].tobytes())
    assert found == on_the_host("barriers").tobytes()


def test_the_newest_trees_call_with_plain_numbers_in_the_signatures_own_order():
    source = "__kernel void scale(__global float *out, const int n, __global float *in) { *out = n * *in; }"
    spaces = AddrSpace.GLOBAL, AddrSpace.ALU, AddrSpace.GLOBAL
    elf = SimpleNamespace(
        signature=[(None, space, dtypes.float, ()) for space in spaces],
        program=SimpleNamespace(src=[SimpleNamespace(op=Ops.SOURCE, arg=source)]),
    )
    out, given = np.zeros(1, np.float32), np.full(1, 7, np.float32)
    program = opencl_device._program(None, elf, links={})
    program(out.ctypes.data, 3, given.ctypes.data, global_size=(1, 1, 1), local_size=(1, 1, 1), timeout=None)
    assert out[0] == 21


def test_the_newest_trees_make_no_packets_for_a_fake_device(monkeypatch):
    modules, queued = (tinygrad.device, realize), frozenset({"QCOM", "AMD"})
    for module in modules:
        monkeypatch.setattr(module, "HCQ_DEVS", queued, raising=False)
    fake_device._launch_kernels_directly("QCOM")
    assert [module.HCQ_DEVS for module in modules] == [{"AMD"}, {"AMD"}]
