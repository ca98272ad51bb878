"""What makes compiles quick also works under the imitation of the newest tinygrad."""

import pytest

from stages.protocol.capabilities import Capability
from tests.support import trees
from tests.support.kiln import ROOT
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
def test_the_newest_interfaces_keep_relinking_and_both_caches(cold_kiln, tmp_path):
    kiln = cold_kiln  # its cache is copied, which other tests must not be writing to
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


CAPTURES_TWICE = """
    import io, sys
    sys.path[:0] = sys.argv[1:]
    from tinygrad import Tensor, TinyJit
    from stages.accelerate import generations, pickling

    def pickled():
        kept = []

        def network(x):
            kept.append((x * 2).contiguous().realize())
            return (kept[0] + 1).contiguous().sum().realize()

        jit, x = TinyJit(network, prune=True), Tensor([1.0, 2.0]).realize()
        jit.cnt = 1
        with generations.jit_adapter().holding_back(jit, lambda *_: False, []):
            jit(x)
        assert {"ALLOC", "EXTERN"} <= {node.op.name for node in jit.captured._linear.toposort()}
        print("allocated" if kept[0].uop.base.buffer.is_allocated() else "unallocated")
        pickling.dump(jit, file := io.BytesIO(), "plain")
        return file.getvalue()

    print("equal" if pickled() == pickled() else "different")
"""


def test_a_capture_pickles_neither_scratch_memory_nor_its_numbers(kiln, tmp_path):
    output = kiln.python(CAPTURES_TWICE, trees.tree("bytes-only", tmp_path), ROOT, DEV="PYTHON", PARALLEL="0")
    assert output.split() == ["unallocated", "unallocated", "equal"]
