"""Cross-building for a comma device: under each tinygrad, with each compiler, and loading what comes of it."""

import json
import os
import re
import shutil
import sys

import pytest

from tests.support import qualcomm_stand_in, trees
from tests.support.devices import needs_mesa
from tests.support.kiln import TINY, Kiln, copy_code

ON_THE_FAKE_DRIVER = """
    from tests.support import adreno_driver
    adreno_driver.install()
"""
VERIFY = f"""{ON_THE_FAKE_DRIVER}
    import sys
    from pathlib import Path
    from modelkiln_runtime.verify import verify
    print(verify(Path(sys.argv[1])).report("m"))
"""
# As a fork does it, with nothing of ours.
LOAD = f"""{ON_THE_FAKE_DRIVER}
    import json, numpy, pathlib, pickle, sys
    from tinygrad import Tensor
    jit = pickle.loads(pathlib.Path(sys.argv[1], "network_tinygrad.pkl").read_bytes())
    jit(x=Tensor(numpy.ones((1, 16), "float32"), device="NPY"))
    print(json.dumps(adreno_driver.launches))
"""
ON_ARM64 = """
    import platform
    from stages.emulate import qualcomm
    platform.machine = lambda: "aarch64"
    try:
        print(qualcomm.library())
    except qualcomm.CompilerUnavailable as why:
        print(why)
"""


def for_the_car(kiln, model=TINY, **target):
    """With a home of its own, where tinygrad has fetched nothing and, behind a closed port, could not."""
    home = kiln.folder / "home"
    kiln.env = {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache"), "https_proxy": "http://127.0.0.1:1"}
    kiln.env["PATH"] = f"{home}/bin:{os.environ['PATH']}"
    return kiln.registry({"m": model}, target="qcom", targets={"qcom": {"cross": True, **target}})


def kernels_with_textures(kiln):
    pickled = (kiln.build("m", "qcom") / "network_tinygrad.pkl").read_bytes()
    return len(set(re.findall(rb"__kernel void \w+\([^)]*image2d_t[^)]*\)", pickled)))


@pytest.fixture(scope="module")
def qualcomms(tmp_path_factory, shared_cache):
    kiln = for_the_car(Kiln(tmp_path_factory.mktemp("qualcomm"), shared_cache), env={"DEV": "QCOM:CL"})
    library = qualcomm_stand_in.install(kiln.folder / "home", trees.released("0.14.0"))
    kiln.run()
    return kiln, library


def on_the_device(kiln, script, release, plain_tinygrad, dev):
    return kiln.python(script, release, **plain_tinygrad | {"DEV": dev, "IMAGE": "1"})


@pytest.mark.parametrize(
    ("version", "env", "lacking"),
    [
        ("0.12.0", {}, "can be made only on the device"),
        pytest.param("0.13.0", {}, "runs it only on arm64", marks=pytest.mark.slow),
        pytest.param("0.14.0", {"DEV": "QCOM:CL"}, "Qualcomm's compiler, but", marks=pytest.mark.slow),
        pytest.param("bytes-only", {}, "can be made only on the device", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_the_cars_own_kernels_are_validated_with_textures_and_release_says_what_it_needs(kiln, version, env, lacking):
    for_the_car(kiln, tinygrad=str(trees.tree(version, kiln.folder)), env=env).run("validate")
    assert kernels_with_textures(kiln) >= 3
    result = kiln.fail("release")
    assert result.failed == {"release:m"}
    assert "give the target `ssh`" in result.output
    assert lacking in result.output
    assert not kiln.release("m", "qcom").exists()


@pytest.mark.slow
def test_a_tinygrad_that_writes_wrong_opencl_for_the_adreno_alone_is_caught(kiln, tmp_path):
    copy_code(trees.released("0.12.0") / "tinygrad", tmp_path / "tree/tinygrad")
    with (tmp_path / "tree/tinygrad/renderer/cstyle.py").open("a") as file:
        file.write("\nQCOMRenderer.render = lambda *a: OpenCLRenderer.render(*a).replace('.w', '.z')\n")
    output = for_the_car(kiln, tinygrad=str(tmp_path / "tree")).fail("validate").output
    assert "gave wrong values on QCOM" in output
    assert "OpenCL cannot stand in" not in output  # which would hide the fault


@pytest.mark.parametrize(
    ("version", "target", "remedy"),
    [
        ("0.13.0", {"extends": "qcom", "env": {"DEV": "QCOM:IR3"}}, "leave IR3 out"),
        ("0.12.0", {"extends": "qcom", "env": {"DEV": "QCOM:IR3"}}, "leave IR3 out"),
        ("0.13.0", {"extends": "amd-egpu"}, "build on the device"),
        ("0.11.0", {"extends": "cpu"}, "build on the device"),
    ],
)
def test_what_an_older_tinygrad_cannot_cross_build_gets_a_sentence(kiln, version, target, remedy):
    target = target | {"cross": True, "tinygrad": str(trees.released(version))}
    assert remedy in kiln.registry({"m": TINY}, target="car", targets={"car": target}).fail("compile").output


@pytest.mark.slow
def test_with_qualcomms_compiler_a_release_passes_verify_under_the_real_device_class(
    qualcomms, plain_tinygrad, tmp_path
):
    kiln, _ = qualcomms
    assert "Qualcomm's libllvm-qcom.so" in kiln.manifest("m", "qcom")["toolchain"]["compiler"]
    release = shutil.copytree(kiln.release("m", "qcom"), tmp_path / "m")
    assert "leave IR3 out" in on_the_device(kiln, VERIFY, release, plain_tinygrad, "QCOM:IR3")
    assert on_the_device(kiln, VERIFY, release, plain_tinygrad, "QCOM").startswith("ok")
    assert json.loads((release / "measurements.json").read_text())["on_device"]


def test_another_build_of_the_compiler_is_another_toolchain_and_its_failure_a_sentence(qualcomms):
    kiln, library = qualcomms
    content = library.read_text()
    library.write_text("broken")
    try:
        assert "Qualcomm's compiler failed on a kernel" in kiln.fail("compile").output
    finally:
        library.write_text(content)


@pytest.mark.slow
def test_doctor_says_what_a_release_lacks_and_nothing_is_downloaded(kiln):
    library = qualcomm_stand_in.install(kiln.folder / "home", trees.released("0.14.0"))
    shutil.rmtree(downloads := library.parents[3])
    result = for_the_car(kiln, env={"DEV": "QCOM:CL"}).run("doctor", "target=qcom")
    assert "only for `validate`" in result.output
    assert "tinygrad has not fetched it yet" in result.output
    assert not list(downloads.glob("*"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which libraries are loaded")
def test_on_arm64_the_compiler_is_the_library_that_tinygrad_loads(kiln, tmp_path):
    import _ctypes  # any shared library will do

    library = shutil.copy(_ctypes.__file__, tmp_path / "libllvm-qcom.so")
    assert kiln.python(ON_ARM64, DEV="CPU", LLVM_QCOM_PATH=str(library)).strip() == str(library)
    assert "is not installed" in kiln.python(ON_ARM64, DEV="CPU")


@pytest.mark.slow
@needs_mesa
def test_mesas_binaries_load_under_the_real_device_class_in_one_batch_with_textures(kiln, plain_tinygrad):
    for_the_car(kiln).run()
    launches = json.loads(on_the_device(kiln, LOAD, kiln.release("m", "qcom"), plain_tinygrad, "QCOM:IR3"))
    assert len(launches) == kiln.manifest("m", "qcom")["units"]["network"]["kernels"]
    assert sum(launch["textures"] > 0 for launch in launches) >= 3
    assert len({launch["submission"] for launch in launches}) == 1
    assert max(launch["threads"] for launch in launches) <= 128
