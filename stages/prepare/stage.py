"""prepare:<model>:<component>: rewrites a normalised graph for the kind of device, and takes it apart."""

import copy
import gc
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from stages.onnx_io import onnx_graph
from stages.prepare import editing
from stages.prepare.activations import pad_ahead, store_images, store_joins, store_operands, store_products
from stages.prepare.architecture import take_apart
from stages.prepare.fold import fold_constants, fold_scales
from stages.prepare.means import take_means_early
from stages.prepare.outline import outline
from stages.prepare.precision import narrow, widen
from stages.prepare.siblings import join_siblings
from stages.prepare.sizes import round_sizes
from stages.prepare.textures import fit_to_textures
from stages.prepare.weights import for_vectors, for_warps, pack_weights
from stages.process.channel import channel
from stages.protocol.compile import Prepare
from stages.protocol.messages import Context
from stages.protocol.rewriting import Rewrite, Rewriting

_NUMPY_TYPES = set(range(onnx.TensorProto.FLOAT, onnx.TensorProto.UINT64 + 1)) - {onnx.TensorProto.STRING}


def _passes(rewriting: Rewriting) -> list[Callable[[ir.Model], None]]:
    on_gpu = rewriting.is_gpu
    table: dict[Rewrite, Callable[[ir.Model], None]] = {
        Rewrite.FOLD_CONSTANTS: fold_constants,
        Rewrite.FOLD_SCALES: fold_scales,
        Rewrite.EARLY_MEANS: take_means_early,
        Rewrite.JOIN_SIBLINGS: join_siblings,
        Rewrite.ROUND_SIZES: partial(round_sizes, on_gpu=on_gpu, stores_weights=rewriting.changes_weights),
        Rewrite.PAD_AHEAD: partial(pad_ahead, on_gpu=on_gpu),
        Rewrite.STORE_IMAGES: store_images,
        Rewrite.STORE_OPERANDS: partial(store_operands, on_gpu=on_gpu),
        Rewrite.STORE_JOINS: store_joins,
        Rewrite.STORE_PRODUCTS: partial(store_products, channels_last=rewriting.textures),
        Rewrite.PACK_WEIGHTS: partial(pack_weights, layout=for_warps if on_gpu else for_vectors),
        Rewrite.WIDEN: widen,
    }
    return [table[each] for each in Rewrite if each in rewriting.rewrites]


def load_with_shapes(proto: onnx.ModelProto, folder: Path) -> ir.Model:
    """The passes choose layouts by the shapes that onnx infers for the whole graph."""
    twin = copy.deepcopy(proto)
    onnx_graph.rename_contiguous(twin, "Identity")
    with suppress(onnx.shape_inference.InferenceError):
        twin = onnx.shape_inference.infer_shapes(twin, data_prop=True)
    for own, inferred in ((proto.graph.value_info, twin.graph.value_info), (proto.graph.output, twin.graph.output)):
        del own[:]
        own.extend(inferred)
    return editing.load(proto, folder)


def prepare(model: ir.Model, source: Path, destination: Path | None, rewriting: Rewriting) -> onnx.ModelProto:
    """Rewrites a normalised model, whose weights are in `source`. Inputs and outputs keep their names and shapes."""
    if not rewriting.float64:
        narrow(model)
    if rewriting.textures:
        fit_to_textures(model)
    types = {value.const_value.dtype for value in model.graph.initializers.values() if value.const_value}
    is_plain = types <= _NUMPY_TYPES and not list(model.graph.subgraphs())
    for each in _passes(rewriting) if is_plain else ():
        each(model)
    if destination and is_plain:
        return editing.save(model, destination)
    if destination:
        channel.note("the graph is not optimised, because it has subgraphs or unusual number types")
        shutil.copytree(source, destination, copy_function=shutil.copyfile)
    return editing.serialize(model)


def run(params: Prepare, context: Context) -> None:
    source, signature = params.source.path, params.signature.read()
    destination = params.prepared.path if params.prepared else None
    rewriting = params.variant.read().applied(params.rewriting)
    if destination and not rewriting.changes_weights:  # the plan could not know that, before the variant was chosen
        shutil.copytree(source, destination, copy_function=shutil.copyfile)
        destination = None
    load = load_with_shapes if rewriting.rewrites else editing.load
    model = load(onnx.load_model_from_string(params.normalized.path.read_bytes()), source)
    proto, folder = prepare(model, source, destination, rewriting), destination or source
    del model
    gc.collect(1)  # its nodes refer to each other, and it holds any weights that the file had in Constant nodes
    digest = take_apart(proto, folder, signature, params.parts.path, rewriting.textures).digest
    if params.outline:
        whole = onnx.load_model_from_string(params.normalized.path.read_bytes())
        params.outline.path.write_bytes(outline(whole, params.source.path, digest).SerializeToString())
