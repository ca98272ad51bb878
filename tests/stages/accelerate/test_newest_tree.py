"""What makes compiles quick also works under the imitation of the newest tinygrad."""

import pytest

from stages.protocol.capabilities import Capability
from tests.support import trees
from tests.support.rebuilding import artifact, checkout, how, is_relinked
from tests.support.small_onnx import write_dense

EXPECTED = (
    Capability.BINARY_CACHE,
    Capability.QUICK_START,
    Capability.CANONICAL_PICKLES,
    Capability.RELINKING,
    Capability.KERNEL_CACHE,
    Capability.NO_SCRATCH,
    Capability.REPEATABLE,
)


@pytest.mark.slow
def test_the_newest_interfaces_keep_relinking_and_both_caches(kiln, tmp_path):
    for seed in (0, 1):
        write_dense(kiln.folder / f"m{seed}.onnx", seed)
    target = {"tinygrad": str(trees.tree("bytes-only", tmp_path))}
    kiln.registry({f"m{seed}": {"onnx": f"m{seed}.onnx"} for seed in (0, 1)}, targets={"cpu": target})
    output = kiln.run("validate:m0").output
    disabled = " ".join(line.rpartition(":")[0] for line in output.splitlines() if ": no " in line)
    assert Capability.KERNEL_OPTIONS in disabled and "this tinygrad chooses its own" in output
    assert not [capability for capability in EXPECTED if capability in disabled]
    assert any((kiln.cache / "binaries").iterdir())

    kiln.run("validate:m1")
    assert is_relinked(kiln, "m1")
    without_templates = checkout(kiln, tmp_path, "kernels")
    without_templates.run("compile:m1")
    assert how(without_templates, "m1").startswith("lowered 0 kernels")
    assert artifact(without_templates, "m1") == artifact(kiln, "m1") != artifact(kiln, "m0")
