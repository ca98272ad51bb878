"""prepare:<model>:<component>: rewrites a graph for the kind of device that will run it, and takes it apart."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from stages.prepare.activations import pad_ahead, store_images, store_operands
from stages.prepare.architecture import take_apart
from stages.prepare.editing import Graph
from stages.prepare.fold import fold_constants, fold_scales
from stages.prepare.precision import widen
from stages.prepare.siblings import join_siblings
from stages.prepare.weights import for_vectors, for_warps, pack_weights
from stages.process.channel import channel
from stages.protocol.compile import Prepare
from stages.protocol.messages import Context

_FOLDS = (fold_constants, fold_scales, join_siblings)
_STORES = (pad_ahead, store_images, store_operands)
REWRITES: dict[str, tuple[Callable[[Graph], None], ...]] = {
    "cpu": (*_FOLDS, *_STORES, partial(pack_weights, layout=for_vectors), widen),
    "gpu": (*_FOLDS, *_STORES, partial(pack_weights, layout=for_warps)),
}


def prepare(source: Path, destination: Path, kind: str) -> None:
    """Both are folders that hold a model.onnx. Inputs and outputs keep their names and shapes."""
    if (graph := Graph.load(source)) is None:
        channel.note("the graph stays as it is, because it has subgraphs, functions or unusual number types")
        shutil.copytree(source, destination, copy_function=shutil.copyfile)
        return
    for rewrite in REWRITES[kind]:
        rewrite(graph)
    graph.save(destination)


def run(params: Prepare, context: Context) -> None:
    folder = params.source.path
    if params.prepared and params.kind:
        prepare(folder, folder := params.prepared.path, params.kind)
    take_apart(folder, params.signature.read(), params.parts.path)
