"""With no emulator, tinygrad's own OpenCL stands in for a QCOM: enough to validate, and never to release."""

import pytest

from stages.protocol.capabilities import PROVIDERS
from tests.support import imitations
from tests.support.devices import needs_opencl, needs_rusticl, rusticl_python
from tests.support.kiln import TINY

NO_WINGS = ", ".join(["emulator", *PROVIDERS])  # which also spares the probe its trials on a slow driver
# Each is appended to a file of tinygrad.
NO_TEXTURES = "codegen/late/coalesce.py", "def image_valid_dims(*arguments): return []"
SWAPS_LANES = """
def _render(*arguments, render=OpenCLRenderer.render):
  source = render(*arguments)
  return source.replace(".w", ".z") if "read_imagef" in source and {} else source
OpenCLRenderer.render = _render
"""
WRONG_TEXTURES = "renderer/cstyle.py", SWAPS_LANES.format("True")
# The small product divides nothing, so it passes, and the fault is left for the model's parity.
WRONG_IN_THE_MODEL = "renderer/cstyle.py", SWAPS_LANES.format("'(1/' in source")


def for_the_car(kiln, without="emulator", fault=None, **target):
    if fault:
        imitations.append(imitations.copy_renaming(kiln.folder / "fork", {}) / fault[0], fault[1])
        target["tinygrad"] = "fork"
    target |= {"cross": True, "env": {"DEV": "QCOM:CL", "MODELKILN_WITHOUT": without}}
    return kiln.registry({"m": TINY}, target="qcom", targets={"qcom": target})


@pytest.mark.slow
@needs_rusticl
def test_with_the_wings_deleted_opencl_validates_with_textures_and_makes_no_release(kiln, tmp_path):
    kiln.own_code(tmp_path / "code", "emulate", "accelerate")
    result = for_the_car(kiln, "", python=rusticl_python(tmp_path / "rusticl")).fail("release")
    assert "validate:m:network" in result.ran
    assert "standing in for QCOM" in result.output
    assert "stages/emulate is not installed" in result.output
    assert b"read_imagef" in (kiln.build("m", "qcom") / "network_tinygrad.pkl").read_bytes()
    assert kiln.receipt("validate:m:network", "qcom")["key"]["toolchain"]["device"] == "CL"
    assert result.failed == {"release:m"}
    assert not kiln.release("m", "qcom").exists()
    assert "standing in for QCOM, only for `validate`" in kiln.run("doctor", "target=qcom").output


@pytest.mark.slow
@needs_rusticl
@pytest.mark.parametrize(
    ("fault", "cause"),
    [(NO_TEXTURES, "uses no textures"), (WRONG_TEXTURES, "wrong values"), (WRONG_IN_THE_MODEL, "parity: outputs")],
)
def test_the_stand_in_catches_a_fault_in_textures(kiln, tmp_path, fault, cause):
    for_the_car(kiln, NO_WINGS, fault, python=rusticl_python(tmp_path / "rusticl"))
    assert cause in kiln.fail("validate").output


@pytest.mark.parametrize("vendors", [pytest.param("/etc/OpenCL/vendors/pocl.icd", marks=needs_opencl), "nowhere"])
def test_without_a_driver_that_has_textures_the_error_says_what_to_install(kiln, vendors):
    output = for_the_car(kiln).fail("compile", OCL_ICD_VENDORS=vendors).output
    assert "MODELKILN_WITHOUT says so" in output
    assert "apt install mesa-opencl-icd" in output


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("del jit_loader", "cannot import name 'jit_loader'"),
        ("def jit_loader(): pass", "the emulator cannot run a kernel"),
        pytest.param("def jit_loader(*_): __import__('os').abort()", "its trial crashed", marks=pytest.mark.slow),
    ],
)
def test_an_emulator_that_does_not_fit_is_found_before_any_compile_and_blames_no_node(kiln, fault, cause):
    for_the_car(kiln, "", ("runtime/support/elf.py", fault))
    result = kiln.fail("compile", OCL_ICD_VENDORS="nowhere", MODELKILN_DIAGNOSE="1")
    assert f"there is no emulator ({cause}" in result.output
    assert "node" not in result.output
