"""A tiny supercombo that a fork would take: it has a real one's slices, and is not marked as made up."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stages.synthetic.build import write_model
from tests.support.echo_releases import variant

REVISION = "0123456789abcdef0123456789abcdef01234567"
V26 = {"starpilot": {"catalog": "v26", "compiler_revision": REVISION}}
KEYS = {"model_size": "16x8", "cameras": ["64x48"], "behavior_version": "v15"}


def write_supercombo(path, seed=0, padding_mib=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_model(path, variant("supercombo", img=(1, 12, 4, 8), big_img=(1, 12, 4, 8))["supercombo"], seed)
    model = onnx.load(path)
    model.metadata_props.remove(next(each for each in model.metadata_props if each.key == "modelkiln_synthetic"))
    if padding_mib:
        _pad(model.graph, padding_mib)
    onnx.save(model, path)
    return path


def _pad(graph, mib):
    """With a table of which the first pixel picks a row, so that no pass can drop it and it costs little to run."""
    table = np.random.default_rng(0).random((256, mib << 10), np.float32) / 1000
    constants = {"table": table, "flat": np.array([-1]), "first": np.array([0])}
    constants |= {"width": np.array([2580]), "second": np.array([1])}
    graph.initializer.extend(numpy_helper.from_array(value, f"pad_{name}") for name, value in constants.items())
    (last,) = (node for node in graph.node if "outputs" in node.output)
    last.output[0] = "pad_before"
    for kind, inputs, output, attributes in (
        ("Reshape", ["img", "pad_flat"], "pad_pixels", {}),
        ("Slice", ["pad_pixels", "pad_first", "pad_second"], "pad_pixel", {}),
        ("Cast", ["pad_pixel"], "pad_index", {"to": onnx.TensorProto.INT32}),
        ("Gather", ["pad_table", "pad_index"], "pad_row", {}),
        ("Slice", ["pad_row", "pad_first", "pad_width", "pad_second"], "pad_cut", {}),
        ("Cast", ["pad_cut"], "pad_half", {"to": onnx.TensorProto.FLOAT16}),
        ("Add", ["pad_before", "pad_half"], "outputs", {}),
    ):
        graph.node.append(helper.make_node(kind, inputs, [output], **attributes))
