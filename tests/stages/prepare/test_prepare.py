"""Each graph rewrite alone, and all of them together, against onnxruntime on the source."""

from collections import Counter
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from stages.onnx_io import onnx_graph
from stages.prepare import editing
from stages.prepare.activations import pad_ahead, store_images, store_operands
from stages.prepare.fold import fold_constants, fold_scales
from stages.prepare.nodes import attribute
from stages.prepare.normalize.graph import normalized
from stages.prepare.precision import widen
from stages.prepare.siblings import join_siblings
from stages.prepare.stage import load_with_shapes, prepare
from stages.prepare.weights import for_vectors, for_warps, pack_weights
from stages.prepare.writer import rewrite
from stages.protocol.rewriting import Rewrite, Rewriting
from tests.support.exported_graphs import model_of
from tests.support.layer_builder import Builder, odd_network, run_model


def assert_same_function(source, prepared, tolerance=1e-5):
    for expected, found in zip(run_model(source), run_model(prepared), strict=True):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def loaded(source):
    """As `prepare` gets it from `metadata`."""
    (port,) = onnx_graph.inputs(onnx_graph.read(source).graph)
    shape = tuple(side.dim_value for side in port.type.tensor_type.shape.dim)
    return load_with_shapes(normalized(source, {port.name: shape}), source)


def rewritten(source, run_pass, tolerance=1e-5):
    """The graph that a pass saves, once it is seen to compute the same."""
    run_pass(model := loaded(source))
    editing.save(model, source / "prepared")
    assert_same_function(source, source / "prepared", tolerance)
    return editing.read(source / "prepared").graph


def prepared(source, destination, kind):
    plain = Rewriting(is_gpu=kind == "gpu")
    return prepare(loaded(source), source, destination, plain.switched(*plain.choices, on=True))


def operators(graph):
    return [node.op_type for node in graph]


def weight_shapes(graph, dtype):
    return [value.shape.numpy() for value in graph.initializers.values() if value.dtype.numpy() == dtype]


def stored(graph):
    """The operators whose results go through memory, each with whether its channels come last."""
    found = [node.inputs[0].producer() for node in graph if node.op_type == "Contiguous"]
    return [
        (node.inputs[0].producer().op_type, True) if node.op_type == "Transpose" else (node.op_type, False)
        for node in found
    ]


@pytest.mark.parametrize("source_is", ["the input", "an output", "read elsewhere"])
def test_a_rule_may_return_a_value_whose_own_name_is_still_needed(tmp_path, source_is):
    build = Builder((2, 3))
    value = "x" if source_is == "the input" else build.op("Tanh", "x")
    outputs = [build.op("Sum", value), value if source_is == "an output" else build.op("Neg", value)]
    drop_sums = partial(rewrite, rule=lambda write, node: node.inputs[0] if node.op_type == "Sum" else None)
    graph = rewritten(build.save(tmp_path, *outputs), drop_sums)
    assert [each.name for each in (*graph.inputs, *graph.outputs)] == ["x", *outputs]
    assert "Sum" not in operators(graph)


def test_pruning_keeps_a_batch_norm_in_training_mode(tmp_path):
    nodes = "y, mean, variance = BatchNormalization<training_mode = 1>(x, w, w2, w3, w4)"
    model = editing.load(
        model_of(17, "float[2,2] x, float[2] w, float[2] w2, float[2] w3, float[2] w4", nodes)[0], tmp_path
    )
    editing.prune(model)
    assert (attribute(model.graph[0], "training_mode"), model.graph[0].outputs[2].name) == (1, "variance")


def test_views_and_arithmetic_of_weights_become_weights(tmp_path):
    build = Builder((2, 6))
    flat = build.op("Mul", build.weight(24), build.op("Sqrt", build.weight(24, low=0.1)))
    matrix = build.op("Transpose", build.op("Reshape", flat, build.constant([4, -1])))
    graph = rewritten(build.save(tmp_path, build.op("MatMul", "x", matrix)), fold_constants)
    assert operators(graph) == ["MatMul"]


@pytest.mark.parametrize("bias", [True, False])
def test_batch_norm_scale_and_shift_fold_into_a_convolution(tmp_path, bias):
    build = Builder((1, 4, 5, 5))
    image = build.batch_norm(build.conv("x", 4, 6, window=3, groups=2, bias=bias), 6)
    image = build.op("Add", build.op("Mul", build.weight(6, 1, 1), image), build.weight(1, 6, 1, 1))
    assert operators(rewritten(build.save(tmp_path, image), fold_scales)) == ["Conv"]


def test_a_scale_along_the_width_is_not_taken_for_one_along_the_channels(tmp_path):
    build = Builder((1, 5, 5, 5))
    source = build.save(tmp_path, build.op("Mul", build.conv("x", 5, 5), build.weight(5)))
    assert operators(rewritten(source, fold_scales)) == ["Conv", "Mul"]


@pytest.mark.parametrize("other_use", ["reader", "output"])
def test_a_convolution_that_is_also_used_unscaled_is_not_folded(tmp_path, other_use):
    build = Builder((1, 4, 3, 3))
    scaled = build.batch_norm(image := build.conv("x", 4, 4), 4)
    outputs = [build.op("Add", image, scaled)] if other_use == "reader" else [image, scaled]
    assert "BatchNormalization" in operators(rewritten(build.save(tmp_path, *outputs), fold_scales))


def test_float16_weights_are_not_rounded_again(tmp_path):
    build = Builder((1, 4, 3, 3), "float16")
    source = build.save(tmp_path, build.op("Mul", build.conv("x", 4, 4), build.weight(4, 1, 1)))
    assert operators(rewritten(source, fold_scales)) == ["Conv", "Mul"]


def test_widening_computes_in_float32_and_keeps_large_weights_small(tmp_path):
    build = Builder((1, 256), "float16")
    vector = build.op(
        "Cast", build.op("Cast", build.dense("x", 256, 128), to=TensorProto.FLOAT), to=TensorProto.FLOAT16
    )
    fill = helper.make_tensor("", TensorProto.FLOAT16, [1], [0.5])
    halves = build.op("ConstantOfShape", build.constant([1, 128]), value=fill)
    graph = rewritten(build.save(tmp_path, build.op("Add", vector, halves)), widen, tolerance=2e-3)
    assert run_model(tmp_path / "prepared")[0].dtype == np.float32
    assert weight_shapes(graph, "float16") == [(128, 256)]


@pytest.mark.parametrize("opset", [9, 17])
def test_heads_with_equal_activations_become_one_layer(tmp_path, opset):
    build = Builder((2, 8), opset=opset)
    heads = [build.op("LeakyRelu", build.dense("x", 8, width), alpha=alpha) for width, alpha in ((3, 0.1), (5, 0.5))]
    heads.append(build.op("LeakyRelu", build.op("Gemm", "x", build.weight(8, 4), build.weight(4)), alpha=0.1))
    graph = rewritten(build.save(tmp_path, *heads), join_siblings)
    assert sorted(node.inputs[1].shape.numpy() for node in graph if node.op_type == "Gemm") == [
        (5, 8),
        (7, 8),
    ]


@pytest.mark.parametrize("opset", [9, 17])
def test_only_dense_convolutions_are_padded_ahead(tmp_path, opset):
    build = Builder((1, 4, 6, 5), opset=opset)
    lopsided = build.op("Conv", "x", build.weight(4, 4, 3, 3), pads=[0, 1, 2, 0])
    graph = rewritten(build.save(tmp_path, build.conv(lopsided, 4, 4, window=3, groups=4)), pad_ahead)
    assert operators(graph) == ["Pad", "Conv", "Conv"]
    assert [attribute(node, "pads") for node in graph[1:]] == [[0] * 4, [1] * 4]


@pytest.mark.parametrize(("dtype", "pads"), [("float16", 1), ("float32", 2)])
def test_for_tensor_cores_only_the_first_image_is_padded_ahead(tmp_path, dtype, pads):
    build = Builder((1, 4, 6, 5), dtype)
    source = build.save(tmp_path, build.conv(build.conv("x", 4, 4, window=3), 4, 4, window=3))
    assert operators(rewritten(source, partial(pad_ahead, on_gpu=True), 5e-3)).count("Pad") == pads


def test_a_gpu_scales_a_view_as_it_reads_it_and_stores_a_product_that_is_gathered(tmp_path):
    build = Builder((3, 4))
    keys = build.op("Mul", build.op("Transpose", build.op("Tanh", "x")), build.constant(np.float32(0.5)))
    source = build.save(tmp_path, build.op("Gather", build.op("MatMul", "x", keys), build.constant([2, 0])))
    assert stored(rewritten(source, partial(store_operands, on_gpu=True))) == [("Tanh", False), ("MatMul", False)]


def test_an_image_is_stored_once_after_its_activation_with_channels_last(tmp_path):
    build = Builder((1, 4, 5, 3))
    image = build.conv(build.op("Sub", "x", build.weight(4, 1, 1)), 4, 8)
    swish = build.op("Mul", image, build.op("Sigmoid", image))
    graph = rewritten(build.save(tmp_path, build.conv(swish, 8, 2)), store_images)
    assert stored(graph) == [("Sub", True), ("Mul", True)]


def test_a_residual_that_two_kernels_read_is_stored(tmp_path):
    build = Builder((1, 4, 5, 3))
    trunk = build.op("Relu", build.conv("x", 4, 4))
    joined = build.op("Add", trunk, build.conv(build.batch_norm(trunk, 4), 4, 4))
    assert stored(rewritten(build.save(tmp_path, joined), store_images)) == [
        ("Relu", True),
        ("BatchNormalization", True),
    ]


def test_of_two_convolutions_that_are_added_one_is_stored(tmp_path):
    build = Builder((1, 4, 5, 3))
    source = build.save(tmp_path, build.op("Add", build.conv("x", 4, 4), build.conv("x", 4, 4, window=3)))
    assert stored(rewritten(source, store_images)) == [("Conv", True)]


def test_a_products_operand_is_stored_before_its_views(tmp_path):
    build = Builder((2, 3, 4))
    rows = build.op("Reshape", build.op("Tanh", "x"), build.constant([6, 4]))
    source = build.save(tmp_path, build.op("Concat", build.dense(rows, 4, 2), rows, axis=1))
    assert stored(rewritten(source, store_operands)) == [("Tanh", False), ("Gemm", False)]


@pytest.mark.parametrize(
    ("layout", "dtype", "groups", "stored_shape"),
    [
        (for_vectors, "float32", 1, (1, 2, 9, 8, 16)),
        (for_vectors, "float32", 8, (9, 1, 1, 4, 8)),
        (for_warps, "float16", 1, (1, 1, 32, 9, 8)),
        (for_warps, "float32", 8, (9, 1, 1, 4, 8)),
    ],
)
def test_weights_are_stored_as_kernels_read_them(tmp_path, layout, dtype, groups, stored_shape):
    build = Builder((1, 8, 4, 4), dtype)
    source = build.save(tmp_path, build.conv("x", 8, 32, window=3, groups=groups, bias=False))
    graph = rewritten(source, partial(pack_weights, layout=layout))
    assert weight_shapes(graph, dtype) == [stored_shape]


def test_a_shared_weight_is_not_copied(tmp_path):
    build = Builder((2, 16))
    weights = build.weight(16, 16)
    source = build.save(tmp_path, build.op("MatMul", build.op("MatMul", "x", weights), weights))
    assert list(rewritten(source, partial(pack_weights, layout=for_vectors)).initializers) == [weights]


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
@pytest.mark.parametrize(("dtype", "opset", "tolerance"), [("float32", 9, 1e-5), ("float16", 17, 5e-3)])
def test_all_rewrites_together_keep_the_function(tmp_path, kind, dtype, opset, tolerance):
    prepared(source := odd_network(tmp_path / "source", dtype, opset), tmp_path / "prepared", kind)
    assert_same_function(source, tmp_path / "prepared", tolerance)


def test_equal_sources_give_equal_bytes_and_new_weights_give_the_same_graph(tmp_path):
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        prepared(odd_network(tmp_path / name, seed=seed), tmp_path / name / "prepared", "cpu")
    first, again, other = (tmp_path / name / "prepared" for name in ("first", "again", "other"))
    for file in ("model.onnx", "weights.bin"):
        assert (first / file).read_bytes() == (again / file).read_bytes() != (other / file).read_bytes()
    assert onnx_graph.read(first).graph.node == onnx_graph.read(other).graph.node


def test_a_small_weight_in_an_external_file_reaches_the_prepared_folder(tmp_path):
    build = Builder((2, 3))
    path = build.save(tmp_path, build.op("Mul", "x", build.weight(3))) / "model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="small", size_threshold=0)
    assert operators(rewritten(tmp_path, fold_constants)) == ["Mul"]


def test_a_model_with_a_subgraph_is_left_as_it_is(tmp_path):
    build = Builder((2,))
    port = helper.make_tensor_value_info("y", TensorProto.FLOAT, [2])
    branch = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "branch", [], [port])
    source = build.save(
        tmp_path / "source", build.op("If", build.constant(True), then_branch=branch, else_branch=branch)
    )
    prepare(editing.read(source), source, tmp_path / "prepared", Rewriting(tuple(Rewrite)))
    assert (tmp_path / "prepared/model.onnx").read_bytes() == (source / "model.onnx").read_bytes()


def test_the_real_monitoring_model_loses_its_batch_norms(tmp_path, data):
    onnx.save(onnx.load(data / "dmonitoring_0.8.9.onnx"), tmp_path / "model.onnx")
    graph = prepared(tmp_path, tmp_path / "prepared", "cpu").graph
    assert_same_function(tmp_path, tmp_path / "prepared")
    counts = Counter(node.op_type for node in graph.node)
    assert (counts["BatchNormalization"], counts["Conv"]) == (0, 35)
    assert counts["Gemm"] < 23
