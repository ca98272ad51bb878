"""metadata:<model>:variant: looks a model's architecture up among the variants that `tune` kept."""

import hashlib
import json
from pathlib import Path

from modelkiln_runtime.format import records
from stages.onnx_io import onnx_graph
from stages.protocol.messages import Context
from stages.protocol.tune import ChooseVariant, Chosen
from stages.protocol.variant import Variant


def run(params: ChooseVariant, context: Context) -> None:
    components = [
        (name, [each.shape for each in params.signatures[name].read().arguments.values()], _layers(source.path))
        for name, source in sorted(params.sources.items())
    ]
    architecture = hashlib.sha256(json.dumps(components).encode()).hexdigest()[:12]
    subject, variants = f"{architecture}@{context.tools.tinygrad[:8]}", json.loads(params.variants)
    params.variant.write(records.decode(Variant, variants.get(subject, {})))
    elsewhere = any(each.startswith(architecture) and variants[each] for each in variants)
    params.chosen.write(Chosen(subject, elsewhere and subject not in variants))


def _layers(source: Path) -> list[object]:
    """Each node's operator, with the types and shapes of the weights that it reads.

    They come from the user's own file, so that no change to how we rewrite graphs loses a stored tuning. Graphs that
    differ only in something finer share a variant, which is safe, since every build is validated.
    """
    graph = onnx_graph.read(source).graph
    weights = {each.name: (each.data_type, *each.dims) for each in graph.initializer}
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in weights:  # exporters store equal weights once
            weights[node.output[0]] = weights[node.input[0]]
    layers = (node for node in onnx_graph.nodes(graph) if node.op_type != "Identity")
    return [(node.op_type, [weights.get(name) for name in node.input]) for node in layers]
