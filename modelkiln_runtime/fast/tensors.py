"""Sees from a tensor's graph that it is simply a buffer, so that it need not be scheduled or copied."""

from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes


def _under_reshapes(tensor: Tensor) -> Any:
    """Until October 2025, a reshape may also be a VIEW."""
    node: Any = tensor.uop
    while node.op.name == "RESHAPE" or (node.op.name == "VIEW" and node.st.contiguous):
        node = node.src[0]
    return node


def whole_buffer_of(tensor: Tensor) -> Any:
    """Gives None unless the tensor is all of one buffer, in order."""
    node = _under_reshapes(tensor)
    buffer = node.realized if node is node.base else None
    return buffer if buffer is not None and buffer.nbytes == tensor.nbytes() and buffer.base is buffer else None


def reshaped_in_place(tensor: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """The tensor as one reshape of its own buffer, or None if it is anything else."""
    node = _under_reshapes(tensor)
    if node is node.base and node.is_realized and node.realized.nbytes == tensor.nbytes():
        return tensor if tensor.shape == shape and tensor.uop is node else Tensor(node, tensor.device).reshape(shape)
    return None


def uninitialized(shape: tuple[int, ...], dtype: str, device: str) -> Tensor | None:
    """Gives None in the trees after tinygrad 0.14, where `Tensor.empty` has no buffer."""
    tensor = Tensor.empty(*shape, dtype=getattr(dtypes, dtype), device=device)
    return tensor if tensor.uop.base.op.name == "BUFFER" else None


def check() -> None:
    square = Tensor(np.zeros(4, np.float32), device="NPY").reshape(2, 2)
    found = [(whole_buffer_of(each), reshaped_in_place(each, (4,))) for each in (square, square.T)]
    if [[part is None for part in pair] for pair in found] != [[False, False], [True, True]]:
        raise ValueError("a tensor's graph is not as expected")
