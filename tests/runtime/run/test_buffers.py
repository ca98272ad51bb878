"""The quick ways into a tensor are taken only where they give the right bytes."""

from tests.support import imitations

# tinygrad's own copies use other names in this tree, so each fault is met only by a caller of the old name.
LYING = """
from tinygrad.device import Allocator, Buffer
Allocator._copyin = Allocator._copyout = lambda *_: None
_read = Buffer.as_memoryview
Buffer.as_memoryview = lambda self, allow_zero_copy=False, **others: _read(self, **others)
"""
SCRIPT = """
    import sys
    sys.path.insert(0, sys.argv[1])
    import numpy as np
    from modelkiln_runtime.format.interface import TensorSpec
    from modelkiln_runtime.run import buffers
    slot, value = buffers.Slot(TensorSpec((2, 2), "float32"), "CPU"), np.arange(4).reshape(2, 2)
    slot.write(value)
    assert (slot.tensor.numpy() == value).all() and (buffers.read(slot.tensor) == value).all()
    assert (buffers.read(slot.tensor.T) == value.T).all()
    print(buffers.shares_memory("CPU"), bool(buffers.direct_copies("CPU")))
"""


def test_both_ways_are_taken_under_the_installed_tinygrad(kiln, plain_tinygrad):
    assert kiln.python(SCRIPT, "nowhere", **plain_tinygrad) == "True True\n"


def test_a_way_that_lies_is_switched_off(kiln, plain_tinygrad):
    package = imitations.copy_renaming(kiln.folder, {"_copyin": "_upload", "_copyout": "_download"})
    imitations.append(package / "__init__.py", LYING)
    assert kiln.python(SCRIPT, kiln.folder, **plain_tinygrad) == "False False\n"
