"""Cuts long runs of elementwise operations, such as an unrolled solver's, into several kernels.

tinygrad would fuse a whole run. The time that it takes to order one kernel doubles with each value that is read twice.
"""

import onnx_ir as ir

from stages.prepare.activations import downstream, store
from stages.prepare.nodes import Input
from stages.prepare.operators import ELEMENTWISE, VIEWS

_LONGEST = 96  # operations in a row
_READ_TWICE = 12  # what such a value counts for
_FUSED = ELEMENTWISE | VIEWS


def cut_long_chains(model: ir.Model) -> None:
    varying, lengths, cuts = downstream(model.graph, model.graph.inputs), dict[Input, int](), set[Input]()
    for node in model.graph:
        readers = (value := node.outputs[0]).consumers()
        if node.op_type not in _FUSED or value not in varying or any(each.op_type not in _FUSED for each in readers):
            continue
        own = _READ_TWICE if len(readers) > 1 else node.op_type not in VIEWS
        if (length := own + max(lengths.get(each, 0) for each in node.inputs)) > _LONGEST:
            cuts.add(value)
        else:
            lengths[value] = length
    if cuts:
        store(model, cuts, channels_last=False)
