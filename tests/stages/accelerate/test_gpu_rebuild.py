"""Relinking and repeatable bytes on an NVIDIA GPU."""

import pytest

from tests.support.devices import needs_gpu
from tests.support.rebuilding import artifact, check_a_fused_model, checkout, how

pytestmark = [pytest.mark.slow, needs_gpu]


def test_relinked_units_pass_on_the_gpu_and_have_a_cold_builds_bytes(lone_kiln, tmp_path):
    check_a_fused_model(lone_kiln, tmp_path, target="cuda")
    other = checkout(lone_kiln, tmp_path / "third", "kernels")
    other.run("target=cuda", "compile:m2:vision")
    assert how(other, "m2", "vision", "cuda").startswith("lowered 0 kernels")
    assert artifact(other, "m2", "vision", "cuda") == artifact(lone_kiln, "m2", "vision", "cuda")
