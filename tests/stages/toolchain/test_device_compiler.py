"""The words that describe a device's compiler: those that users pin, and those for a tinygrad of other names."""

import re

import pytest

from tests.support import renamed_tree
from tests.support.devices import needs_mesa, needs_nvrtc, needs_opencl, needs_rusticl, rusticl_python
from tests.support.kiln import ROOT

DESCRIBE = """
    import os, pathlib, tinygrad
    from stages.toolchain.device_compiler import describe
    from stages.toolchain.device import provide_clang
    provide_clang(pathlib.Path.cwd())
    device = os.environ["DEV"].partition(":")[0]
    if device in ("CUDA", "AMD", "QCOM"):  # a fake device loads the real compiler
        from stages.emulate.opening import open_fake_devices
        open_fake_devices(pathlib.Path.cwd(), [device])
    (tinygrad.Tensor([1.0]) + 1).tolist()
    print(describe(device))
"""


@pytest.mark.parametrize(
    ("dev", "words"),
    [
        pytest.param("CL", r"OpenCL \d\S+", marks=needs_opencl),
        pytest.param("CUDA:CUDA:sm_90", r"NVRTCCompiler \d+\.\d+", marks=needs_nvrtc),
        pytest.param("QCOM:IR3:a630", r"IR3Compiler libtinymesa\.so [0-9a-f]{12}", marks=needs_mesa),
        ("AMD:LLVM:gfx1200", r"AMDLLVMCompiler \d+\.\d+\.\d+"),
    ],
)
def test_the_words_that_users_pin_stay(kiln, dev, words):
    assert re.fullmatch(words, kiln.python(DESCRIBE, DEV=dev, CACHELEVEL="0").strip())


@pytest.mark.slow
@needs_opencl
@needs_rusticl
def test_under_other_names_the_words_still_tell_compilers_and_gpus_apart(kiln, tmp_path, monkeypatch):
    kiln.env = {"PYTHONPATH": f"{ROOT}:{renamed_tree.renamed(tmp_path / 'tree')}", "CACHELEVEL": "0"}
    assert re.search(r"libLLVM\S+ [0-9a-f]{12}", kiln.python(DESCRIBE, DEV="CPU:LLVM"))
    assert re.match(r"OpenCL \d\S+ for (pthread|cpu)", kiln.python(DESCRIBE, DEV="CL"))
    monkeypatch.setattr("sys.executable", rusticl_python(tmp_path / "rusticl"))
    assert re.match(r"OpenCL \d\S+ for llvmpipe", kiln.python(DESCRIBE, DEV="CL"))
