"""Makes the padding of convolutions and pools explicit. tinygrad's own ignores dilation, and may come out negative."""

from onnx import NodeProto

from stages.prepare.editing import attribute, set_attribute
from stages.prepare.normalize.writer import Results, Writer, drop_attributes


def _halves(totals: list[int], mode: bytes) -> list[int]:
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if mode == b"SAME_UPPER" else more + less


def _geometry(write: Writer, node: NodeProto) -> list[tuple[int, int, int]]:
    """For each side: its length, the stride along it, and how far the window reaches."""
    sides = write.shape(node.input[0])[2:]
    kernel = attribute(node, "kernel_shape") or write.shape(node.input[1])[2:]
    strides, dilations = (attribute(node, name) or [1] * len(sides) for name in ("strides", "dilations"))
    reaches = [(width - 1) * dilation + 1 for width, dilation in zip(kernel, dilations, strict=True)]
    return list(zip(sides, strides, reaches, strict=True))


def pad_window(write: Writer, node: NodeProto) -> Results:
    mode = attribute(node, "auto_pad", b"NOTSET")
    if mode.startswith(b"SAME"):
        totals = [max(0, reach - 1 - (side - 1) % stride) for side, stride, reach in _geometry(write, node)]
        set_attribute(node, "pads", _halves(totals, mode))
        drop_attributes(node, "auto_pad", "ceil_mode")
    elif mode == b"VALID":
        drop_attributes(node, "auto_pad", "pads")
    elif not mode:  # as some exporters spell the default
        drop_attributes(node, "auto_pad")
    return None


def pad_transposed(write: Writer, node: NodeProto) -> Results:
    mode, wanted = attribute(node, "auto_pad", b"NOTSET"), attribute(node, "output_shape")
    if not wanted and not mode.startswith(b"SAME"):
        return pad_window(write, node)
    geometry = _geometry(write, node)
    extras = attribute(node, "output_padding") or [0] * len(geometry)
    lengths = wanted[-len(geometry) :] if wanted else [side * stride for side, stride, _ in geometry]
    totals = [
        (side - 1) * stride + reach + extra - length
        for (side, stride, reach), extra, length in zip(geometry, extras, lengths, strict=True)
    ]
    set_attribute(node, "pads", _halves([max(0, total) for total in totals], mode))
    if wanted:
        set_attribute(
            node, "output_padding", [extra - min(0, total) for extra, total in zip(extras, totals, strict=True)]
        )
    drop_attributes(node, "auto_pad", "output_shape")
    return None


RULES = {
    **dict.fromkeys(("AveragePool", "Conv", "ConvInteger", "MaxPool"), pad_window),
    "ConvTranspose": pad_transposed,
}
