"""reference:<model>:<unit>: writes the inputs and the expected outputs that validation uses, for every target."""

import hashlib
from dataclasses import replace

from modelkiln_runtime.check.route import Route
from modelkiln_runtime.format.manifest import Coverage
from stages.process.channel import channel
from stages.protocol.messages import Context
from stages.protocol.reference import Covered, FusedReference, NetworkReference
from stages.reference import expected, making
from stages.reference.branches import Branches
from stages.reference.coverage import Watch
from stages.reference.footage import FootageSamples
from stages.reference.network import Reference


def run(params: NetworkReference | FusedReference, context: Context) -> None:
    folders = params.sources.values() if isinstance(params, FusedReference) else [params.onnx]
    sources = tuple(sha256 for folder in folders for sha256 in folder.files.values())
    # The seed depends on the files, so that a fault which one model's inputs miss is not missed by a whole catalog.
    seed, ranges = int(hashlib.sha256("".join(sources).encode()).hexdigest(), 16) + params.seed, params.input_ranges
    scenes = Route.read(params.footage.path).legs[0].scenes if params.footage else None
    if isinstance(params, FusedReference):
        chosen = params.vision_coverage.read().frames if params.vision_coverage else ()
        footage = None if scenes is None else FootageSamples(scenes, chosen)
        references = {name: Reference(folder.path) for name, folder in params.sources.items()}
        made = making.for_fused(references, params.wiring.read(), ranges, seed, footage)
    else:
        vision = params.vision
        features = making.features_of(vision.interface.read(), expected.read(vision.expected.path)) if vision else None
        reference, interface, signature = Reference(params.onnx.path), params.interface.read(), params.signature.read()
        watch = Watch(reference)
        footage = None if scenes is None else FootageSamples(scenes, watch=watch)
        plain, branches = not params.driving, Branches(reference) if params.driving else None
        made = making.for_network(
            reference, interface, signature, plain, ranges, features, seed, footage, watch, branches
        )
        _note_overflow(made.samples)
        coverage = replace(watch.coverage(made.samples), frames=footage.frames if footage else ())
        unreached = (*coverage.unreached, *(branches.untaken() if branches else ()))
        _record_coverage(replace(coverage, unreached=unreached), params.covered)
    expected.write(params.expected.path, replace(made, sources=sources))


def _record_coverage(coverage: Coverage, covered: Covered) -> None:
    covered.coverage.write(coverage)
    covered.is_whole.write(coverage.is_whole)
    if names := coverage.unreached:
        others = f", nor {len(names) - 1} more parts that the manifest names" * (len(names) > 1)
        channel.note(f"no sample reaches {names[0]}{others}")


def _note_overflow(samples: list[expected.Expected]) -> None:
    """Whether that matters on a target is for its validation to say."""
    if spoiled := [each for each in samples if expected.DECLARED in each.overflows and not each.optional]:
        channel.note(
            f"with {spoiled[0].label}, the file's float16 overflows in {spoiled[0].overflows[expected.DECLARED]}. "
            "A build passes only where that part is computed in float32"
        )
