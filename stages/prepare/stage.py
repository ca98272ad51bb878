"""prepare:<model>:<component>: rewrites a normalised graph for the kind of device, and takes it apart."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx

from stages.onnx_io import onnx_graph
from stages.prepare.activations import pad_ahead, store_images, store_operands
from stages.prepare.architecture import take_apart
from stages.prepare.editing import Graph
from stages.prepare.fold import fold_constants, fold_scales
from stages.prepare.normalize.number_types import narrow
from stages.prepare.precision import widen
from stages.prepare.siblings import join_siblings
from stages.prepare.weights import for_vectors, for_warps, pack_weights
from stages.process.channel import channel
from stages.protocol.compile import Prepare
from stages.protocol.messages import Context

_FOLDS = (fold_constants, fold_scales, join_siblings)
_STORES = (pad_ahead, store_images, store_operands)
_GPU_STORES = (partial(pad_ahead, on_gpu=True), store_images, partial(store_operands, on_gpu=True))
REWRITES: dict[str, tuple[Callable[[Graph], None], ...]] = {
    "cpu": (*_FOLDS, *_STORES, partial(pack_weights, layout=for_vectors), widen),
    "gpu": (*_FOLDS, *_GPU_STORES, partial(pack_weights, layout=for_warps)),
}


def prepare(source: Path, destination: Path, kind: str, model: onnx.ModelProto | None = None) -> onnx.ModelProto:
    """Both are folders, and `model` stands in for the source's. Inputs and outputs keep their names and shapes."""
    model = model or onnx_graph.read(source)
    if (graph := Graph.load(source, model)) is None:
        channel.note("the graph is not optimised, because it has subgraphs or unusual number types")
        shutil.copytree(source, destination, copy_function=shutil.copyfile)
        return model
    for rewrite in REWRITES[kind]:
        rewrite(graph)
    graph.save(destination)
    return onnx_graph.read(destination)


def run(params: Prepare, context: Context) -> None:
    folder, signature = params.source.path, params.signature.read()
    model = onnx.load_model_from_string(params.normalized.graph.path.read_bytes())
    if not params.float64:
        narrow(model.graph, folder)
    if params.prepared and params.kind:
        model = prepare(folder, folder := params.prepared.path, params.kind, model)
    take_apart(model, folder, signature, params.normalized.read_early.read(), params.parts.path)
