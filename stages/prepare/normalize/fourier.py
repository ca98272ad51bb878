"""A Fourier transform, as a product with a table of what each single input value gives."""

import numpy as np
import onnx_ir as ir

from stages.prepare.nodes import attribute, inputs_of
from stages.prepare.writer import Results, Writer

_LONGEST = 1024  # the table grows with the square of this


def transform(write: Writer, node: ir.Node) -> Results:
    """The last axis holds a real part, or a real and an imaginary one."""
    value, given, axis_given = inputs_of(node, 3)
    shape = write.shape(value)
    axis = write.value(axis_given).item() if axis_given else attribute(node, "axis", -2 if write.opset >= 20 else 1)
    axis, length = axis % len(shape), write.value(given).item() if given else None
    if max(shape[axis], length or 0) > _LONGEST:
        return None
    units = (np.eye(shape[axis])[:, None] * np.array([[1], [1j]])[: shape[-1]]).reshape(-1, shape[axis])
    if attribute(node, "inverse") and attribute(node, "onesided"):
        table = np.fft.irfft(units, length)[..., None]
    else:
        whole = (np.fft.ifft if attribute(node, "inverse") else np.fft.fft)(units, length)
        kept = whole[:, : whole.shape[1] // 2 + 1] if attribute(node, "onesided") else whole
        table = np.stack([kept.real, kept.imag], -1)
    order = [*(each for each in range(len(shape) - 1) if each != axis), axis, len(shape) - 1]
    rows = write.reshape(write.transpose(value, order), [-1, len(table)])
    result = write("MatMul", rows, write.like(value, table.reshape(len(table), -1)))
    result = write.reshape(result, [*(shape[each] for each in order[:-2]), *table.shape[1:]])
    return write.transpose(result, np.argsort(order).tolist())


RULES = {"DFT": transform}
