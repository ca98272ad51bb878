"""reference:<model>:<unit>"""

from dataclasses import replace

from stages.protocol.messages import Context
from stages.protocol.reference import FusedReference, NetworkReference
from stages.reference import expected, making
from stages.reference.network import Reference


def run(params: NetworkReference | FusedReference, context: Context) -> None:
    if isinstance(params, FusedReference):
        folders = list(params.sources.values())
        references = {name: Reference(folder.path) for name, folder in params.sources.items()}
        made = making.for_step(references, params.wiring.read(), params.input_ranges)
    else:
        folders, features = [params.onnx], None
        if vision := params.vision:
            features = making.features_of(vision.interface.read(), expected.read(vision.expected.path))
        reference, interface, signature = Reference(params.onnx.path), params.interface.read(), params.signature.read()
        made = making.for_network(reference, interface, signature, not params.driving, params.input_ranges, features)
    sources = tuple(sha256 for folder in folders for sha256 in folder.files.values())
    expected.write(params.expected.path, replace(made, sources=sources))
