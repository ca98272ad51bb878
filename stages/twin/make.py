"""reference:<model>:twin: makes a twin's weights, prepares its graphs as the model's were, and computes its outputs."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import records
from modelkiln_runtime.format.signature import Argument, fused_signature
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.prepare import stage as prepare
from stages.protocol.compile import ARCHITECTURE, Architecture, NetworkFiles, Prepare
from stages.protocol.messages import Context
from stages.protocol.params import File
from stages.protocol.twin import DIGEST, OBSTACLE, MakeTwin, TwinComponent, TwinVerdict
from stages.reference import expected
from stages.reference.expected import Expectations
from stages.reference.fused import FusedModelReference, unpacked_arguments
from stages.reference.inputs import Inputs, Sample
from stages.reference.network import Reference
from stages.reference.tolerance import expect
from stages.twin.files import TwinFiles
from stages.twin.weights import write_live

_FEATURE_ROWS = 8


def run(params: MakeTwin, context: Context) -> None:
    files = TwinFiles(params.twin.path)
    verdict = TwinVerdict(is_needed=not all(each.is_covered.read() for each in params.components.values()))
    try:
        if verdict.is_needed:
            _make(params, files, context)
    except KilnError as error:
        shutil.rmtree(files.folder, ignore_errors=True)
        verdict = replace(verdict, not_made=str(error).partition(". ")[0])  # the advice is about a user's own file
    files.folder.mkdir(exist_ok=True)
    files.verdict.write(verdict)


def _make(params: MakeTwin, files: TwinFiles, context: Context) -> None:
    wiring, sources = params.wiring.read(), Path(tempfile.mkdtemp())
    outlines = {name: onnx.load_model_from_string(x.outline.path.read_bytes()) for name, x in params.components.items()}
    properties = {name: {each.key: each.value for each in model.metadata_props} for name, model in outlines.items()}
    if obstacles := [each[OBSTACLE] for each in properties.values() if OBSTACLE in each]:
        raise KilnError(obstacles[0])
    samples = {}
    for name, component in params.components.items():
        samples[name] = _samples(params, component.signature.read().arguments, plain=not wiring.driving)
        write_live(outlines[name], [each.inputs for each in samples[name]], sources / name)
        if _prepare(params, component, sources / name, files.network(name), context) != properties[name][DIGEST]:
            raise KilnError("its graph depends on its weights' values, so other weights would get other kernels")
    references = {name: Reference(sources / name) for name in params.components}
    for like in params.likes:
        if like in references:
            made = expect(references[like], samples[like])
        else:
            drawn = _samples(params, unpacked_arguments(fused_signature(wiring)), plain=False)
            made = expect(FusedModelReference(wiring, references), drawn)
        expected.write(files.expected(like).path, Expectations(made, [], [], []))


def _samples(params: MakeTwin, arguments: Mapping[str, Argument], plain: bool) -> list[Sample]:
    """A twin's features have a deviation of 1, as all its outputs do. Extremes are left to the model's own samples."""
    inputs = Inputs(arguments, plain, params.input_ranges).without_features()
    shape = _FEATURE_ROWS, np.size(inputs.features if inputs.features is not None else ())
    drawn = replace(inputs, features=np.random.default_rng(0).standard_normal(shape)).samples()
    return [each for each in drawn if not each.optional]


def _prepare(
    params: MakeTwin, component: TwinComponent, source: Path, network: NetworkFiles, context: Context
) -> str | None:
    """Returns the digest of the twin's architecture."""
    normalized = File(source / MODEL_NAME)
    given = File(source), normalized, component.signature, params.rewriting
    prepare.run(Prepare(*given, network.onnx, network.parts, variant=params.variant), context)
    network.signature.write(component.signature.read())
    return records.read(Architecture, network.parts.path / ARCHITECTURE).digest
