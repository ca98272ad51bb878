"""Makes driving-shaped test models from trained backbones, whose channels are off as often as a real model's are.

A 1x1 convolution turns the cameras' 24 channels into the backbone's 3. After the backbone comes a linear head, which
is scaled so that its outputs have a drive's spreads over road pictures.

    python -m benchmarks.trained resnet FOOTAGE model.onnx
"""

import argparse
import itertools
import math
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.bench import Bench, NothingToMeasure
from modelkiln_runtime.files import write_atomically
from modelkiln_runtime.run.samples import Array
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.protocol.synthetic import FAMILIES
from stages.reference.network import Reference
from stages.synthetic import magnitudes
from stages.synthetic.builder import GraphBuilder, GraphValue, writing
from stages.synthetic.wiring import input_deviation, read_inputs, write_outputs

Weights = Mapping[str, Array]
BLUEPRINT = FAMILIES["supercombo"]["supercombo"]
_TO_RGB = np.array([[1, 0, 1.402], [1, -0.344, -0.714], [1, 1.772, 0]])
_FRAME_SHARES = (0.1, 0.6, 0.1, 0.2)  # the road camera's older and newer frame, and then the wide camera's
_OTHER_INPUTS = 0.2  # the share of an output's spread that each input but the pictures causes
_PICTURES, _FRAME_STRIDE = 24, 40
_PATCH, _HEADS = 14, 6
FOOTAGE, CAMERA = "segment/qcamera.ts", "526x330"  # among the test data, and the size of its frames
_REAL = {
    "monitoring": ("dmonitoring", "dmonitoring_2022.onnx"),
    "old_monitoring": ("network", "dmonitoring_0.8.9.onnx"),
}


def _resnet(graph: GraphBuilder, image: GraphValue, weights: Weights) -> GraphValue:
    def layer(value: GraphValue, convolution: str, norm: str, stride: int = 1) -> GraphValue:
        """Batch normalisation is folded in, as an exporter does."""
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        bias = weights[f"{norm}.bias"] - scale * weights[f"{norm}.running_mean"]
        kernel = weights[f"{convolution}.weight"] * scale.reshape(-1, 1, 1, 1)
        return _convolve(graph, value, kernel, bias, stride, kernel.shape[-1] // 2)

    value = graph.op("Relu", layer(image, "conv1", "bn1", 2))
    halved = (*value.shape[:2], *(side // 2 for side in value.shape[2:]))
    value = graph.op("MaxPool", value, shape=halved, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        narrows = f"{block}.downsample.0.weight" in weights
        inner = graph.op("Relu", layer(value, f"{block}.conv1", f"{block}.bn1", 1 + narrows))
        skip = layer(value, f"{block}.downsample.0", f"{block}.downsample.1", 2) if narrows else value
        value = graph.op("Relu", graph.op("Add", layer(inner, f"{block}.conv2", f"{block}.bn2"), skip))
    return graph.reshape(graph.op("GlobalAveragePool", value, shape=(*value.shape[:2], 1, 1)), 1, -1)


def _vit(graph: GraphBuilder, image: GraphValue, weights: Weights) -> GraphValue:
    def dense(value: GraphValue, name: str) -> GraphValue:
        return graph.affine(value, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(value: GraphValue, name: str) -> GraphValue:
        gain, bias = (graph.constant(weights[f"{name}.{part}"]) for part in ("weight", "bias"))
        return graph.op("LayerNormalization", value, gain, bias, epsilon=1e-6)

    def turned(value: GraphValue, *order: int) -> GraphValue:
        return graph.op("Transpose", value, shape=tuple(value.shape[axis] for axis in order), perm=order)

    def added(value: GraphValue, branch: GraphValue, scale: str) -> GraphValue:
        return graph.op("Add", value, graph.op("Mul", branch, graph.constant(weights[f"{scale}.lambda1"])))

    projection = (weights[f"embeddings.patch_embeddings.projection.{part}"] for part in ("weight", "bias"))
    patches = _convolve(graph, image, next(projection), next(projection), _PATCH, 0)
    width, places = patches.shape[1], weights["embeddings.position_embeddings"][0]
    side = math.isqrt(len(places) - 1)
    rows, columns = (np.linspace(0, side - 1, count).round().astype(int) for count in patches.shape[2:])
    places = np.vstack([places[:1], places[1 + (rows[:, None] * side + columns).ravel()]])
    tokens = [graph.constant(weights["embeddings.cls_token"]), turned(graph.reshape(patches, 1, width, -1), 0, 2, 1)]
    value, count = graph.op("Add", graph.concat(tokens, 1), graph.constant(places[None])), len(places)
    blocks = (f"encoder.layer.{number}" for number in itertools.count())
    for block in itertools.takewhile(lambda name: f"{name}.norm1.weight" in weights, blocks):
        normed = norm(value, f"{block}.norm1")
        query, key, content = (
            graph.reshape(dense(normed, f"{block}.attention.attention.{part}"), 1, count, _HEADS, -1)
            for part in ("query", "key", "value")
        )
        query = graph.op("Mul", turned(query, 0, 2, 1, 3), graph.constant(math.sqrt(_HEADS / width)))
        scores = graph.op("MatMul", query, turned(key, 0, 2, 3, 1), shape=(1, _HEADS, count, count))
        mixed = graph.op("MatMul", graph.op("Softmax", scores), turned(content, 0, 2, 1, 3), shape=query.shape)
        joined = graph.reshape(turned(mixed, 0, 2, 1, 3), 1, count, width)
        value = added(value, dense(joined, f"{block}.attention.output.dense"), f"{block}.layer_scale1")
        hidden = graph.op("Gelu", dense(norm(value, f"{block}.norm2"), f"{block}.mlp.fc1"))
        value = added(value, dense(hidden, f"{block}.mlp.fc2"), f"{block}.layer_scale2")
    return graph.reshape(graph.cut(norm(value, "layernorm"), 1, 0, 1), 1, -1)


BACKBONES: dict[str, tuple[str, Callable[[GraphBuilder, GraphValue, Weights], GraphValue], int]] = {
    "resnet": ("timm/resnet18.a1_in1k", _resnet, 512),  # the repository, the network, and its number of features
    "vit": ("facebook/dinov2-small", _vit, 384),
}


def _convolve(graph: GraphBuilder, image: GraphValue, kernel: Array, bias: Array, stride: int, pad: int) -> GraphValue:
    sides = ((side + 2 * pad - kernel.shape[-1]) // stride + 1 for side in image.shape[2:])
    operands = image, graph.constant(kernel), graph.constant(bias)
    return graph.op("Conv", *operands, shape=(1, len(kernel), *sides), strides=[stride] * 2, pads=[pad] * 4)


def _as_rgb(graph: GraphBuilder) -> GraphValue:
    """The result has about the mean and the deviation that the backbones were trained on."""
    planes = graph.concat([graph.cast(graph.inputs[name]) for name in ("img", "big_img")], 1)
    scaled = graph.op("Div", graph.op("Sub", planes, graph.constant(128)), graph.constant(58))
    of_a_frame = _TO_RGB[:, [0, 0, 0, 0, 1, 2]] / [4, 4, 4, 4, 1, 1]
    kernel = np.hstack([share * of_a_frame for share in _FRAME_SHARES])
    return _convolve(graph, scaled, kernel.reshape(3, 24, 1, 1), np.full(3, 0.2), 1, 0)


def road_pictures(footage: Path, count: int = _PICTURES, seed: int = 0) -> list[dict[str, Array]]:
    """Returns the pictures for `count` calls: random crops of a video's frames, or of one picture."""
    import av  # models that are read from a folder need none of the libraries that make them

    with av.open(str(footage)) as video:
        frames = itertools.islice(video.decode(video=0), 0, count * _FRAME_STRIDE, _FRAME_STRIDE)
        images = [frame.to_image().convert("YCbCr") for frame in frames]  # type: ignore[no-untyped-call]
    random, pictures = np.random.default_rng(seed), []
    for image in itertools.islice(itertools.cycle(images), count):
        width = random.uniform(0.5, 1) * min(image.width, 2 * image.height)
        left, top = random.uniform(0, (image.width - width, image.height - width / 2))
        pixels = np.asarray(image.resize((512, 256), box=(left, top, left + width, top + width / 2)))
        luma = [pixels[row::2, column::2, 0] for column in range(2) for row in range(2)]
        planes = np.stack([*luma, pixels[::2, ::2, 1], pixels[::2, ::2, 2]] * 2)[None]
        pictures.append({"img": planes, "big_img": planes})
    return pictures


def write_trained(path: Path, backbone: str, footage: Path, seed: int = 0) -> None:
    """Writes a supercombo model. Another seed gives it another head."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    repository, network, width = BACKBONES[backbone]
    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    cameras = {name: BLUEPRINT.inputs[name] for name in ("img", "big_img")}
    headless = replace(BLUEPRINT, inputs=cameras, outputs={"outputs": ((1, width), "float16")}, slices=None)
    with tempfile.TemporaryDirectory() as folder:
        with writing(Path(folder, MODEL_NAME), headless) as graph:
            write_outputs(graph, network(graph, _as_rgb(graph), weights))
        features = np.vstack([each["outputs"] for each in map(Reference(Path(folder)), road_pictures(footage))])
    with writing(path, BLUEPRINT, seed) as graph:
        sizes, head = magnitudes.of_outputs(BLUEPRINT), graph.random((graph.output_shape[1], width), 1)
        head = head * (sizes.spreads / (features @ head.T).std(0))[:, None]
        outputs = graph.affine(network(graph, _as_rgb(graph), weights), head, sizes.means - head @ features.mean(0))
        write_outputs(graph, graph.op("Add", outputs, _other_inputs(graph, sizes.spreads)))


def model(bench: Bench, name: str) -> tuple[str, Path]:
    """Returns a trained model's component and file. One that MODELKILN_TEST_MODELS lacks is made, and kept there."""
    if name in _REAL:
        return _REAL[name][0], bench.data(_REAL[name][1])
    path = Path(os.environ.get("MODELKILN_TEST_MODELS") or bench.lasting, f"{name}.onnx").absolute()
    if not path.is_file():
        try:
            write_trained(made := bench.folder / path.name, name, bench.data(FOOTAGE))
        except OSError as error:
            raise NothingToMeasure(f"{path} is not there, and cannot be made: {error}") from None
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, made.read_bytes())
    return "supercombo", path


def _other_inputs(graph: GraphBuilder, spreads: Array) -> GraphValue:
    """Desires and past features move the outputs too, as a driving model's do."""
    sources, trunk = read_inputs(graph), 16
    pieces = sources.vectors | {"features": graph.reshape(graph.dense(sources.histories[0], 4), 1, -1)}
    mixing = np.hstack([graph.random((trunk, x.size), 1) * input_deviation(name, x.size) for name, x in pieces.items()])
    mixed = graph.op("Softsign", graph.linear(graph.concat([*pieces.values()], 1), mixing))
    return graph.linear(mixed, graph.random((len(spreads), trunk), _OTHER_INPUTS) * spreads[:, None], bias=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backbone", choices=BACKBONES)
    parser.add_argument("footage", type=Path, help="a video or a picture of a road")
    parser.add_argument("onnx", type=Path)
    options = parser.parse_args()
    write_trained(options.onnx, options.backbone, options.footage)
