"""Reading an ONNX file's structure without its weights."""

import io
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from modelkiln_runtime.errors import KilnError
from stages.onnx_io.onnx_wire import TruncatedError, external_locations, external_sizes, skeleton

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 5\n"
HTML_PAGE = b"\n\n<!DOCTYPE html>\n<html><body>Sign in</body></html>"


def weights(name, count):
    return numpy_helper.from_array(np.random.default_rng(count).random(count, np.float32), name)


def external(location, length=16):
    tensor = weights("w", 4)
    onnx.external_data_helper.set_external_data(tensor, location, offset=0, length=length)
    tensor.ClearField("raw_data")
    return tensor


def graph(*initializers, nodes=()):
    return helper.make_graph(nodes, "g", [], [], initializers)


def model_bytes(*initializers, nodes=()):
    return helper.make_model(graph(*initializers, nodes=nodes)).SerializeToString()


def test_a_skeleton_refers_to_the_weights_in_place(tmp_path):
    original = helper.make_model(graph(weights("large", 50000), weights("small", 256), weights("edge", 257)))
    helper.set_model_props(original, {"output_slices": "abc"})
    onnx.save(original, tmp_path / "mö.onnx")
    data = skeleton(tmp_path / "mö.onnx")
    model = onnx.load_from_string(data)
    assert len(data) < 2000
    assert [tensor.HasField("raw_data") for tensor in model.graph.initializer] == [False, True, False]
    onnx.load_external_data_for_model(model, str(tmp_path))
    for tensor in model.graph.initializer:
        tensor.ClearField("data_location")
    assert model == original


def test_external_data_is_found_wherever_a_tensor_can_be():
    branch = graph(external("sub/branch.bin"), nodes=[helper.make_node("Constant", [], ["c"], value=external("const"))])
    model = helper.make_model(
        graph(external("./top"), external("top", 99), nodes=[helper.make_node("If", [], [], then_branch=branch)])
    )
    model.graph.sparse_initializer.add().values.CopyFrom(external("sparse"))
    model.functions.add().node.append(helper.make_node("Op", [], [], values=[external("function")]))
    file = io.BytesIO(model.SerializeToString())
    assert external_locations(file) == ["const", "function", "sparse", "sub/branch.bin", "top"]
    assert external_sizes(file)["top"] == 99


@pytest.mark.parametrize("location", ["/data/w", "../w", "a/../../w", "..\\w", "C:\\w", "", ".", "a\0b"])
def test_a_location_outside_the_folder_is_refused(location):
    with pytest.raises(KilnError, match="not a file inside its folder"):
        external_locations(io.BytesIO(model_bytes(external(location))))


def test_a_cut_at_any_byte_is_called_truncated():
    data = model_bytes(weights("w", 100))
    for size in range(2, len(data)):
        with pytest.raises(TruncatedError, match=r"m\.onnx is truncated"):
            external_locations(io.BytesIO(data[:size]), "m.onnx")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "is a Git LFS pointer"),
        (HTML_PAGE, "is an HTML page"),
        (b"PK\x03\x04" + bytes(99), "is not an ONNX file"),
        (b'{"error": "not found"}', "is not an ONNX file"),
        (bytes(999), "is not an ONNX file"),
        (b"\x08\x07\x3a\x02\x0a\x7f\x42\x00", "is a damaged ONNX file"),
    ],
)
def test_other_files_are_named_for_what_they_are(data, message):
    with pytest.raises(KilnError, match=f"m.onnx {message}"):
        external_locations(io.BytesIO(data), "m.onnx")


def test_damage_never_escapes_as_another_exception():
    rng, data, refused = random.Random(3), model_bytes(external("a"), weights("w", 3)), 0
    for _ in range(2000):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        try:
            external_locations(io.BytesIO(damaged))
        except KilnError:
            refused += 1
    assert refused > 200
