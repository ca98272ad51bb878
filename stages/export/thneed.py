"""Writes a compiled network as a thneed file, and holds the replay of that file against onnxruntime."""

from pathlib import Path
from typing import cast

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import thneed_file
from modelkiln_runtime.run import samples
from stages.compile.artifact import load_unit
from stages.export.format import ExportContext
from stages.protocol.validate import NetworkValidation
from stages.reference.network import Reference
from stages.validate.network import validation_inputs
from stages.validate.parity import Tolerance, compare


def write(context: ExportContext, component: str, path: Path, binaries: bool) -> None:
    unit = load_unit(context.units[component], context.tools)
    unit.write(samples.sample(unit.signature))
    try:
        from stages.backend import thneed_queue  # other tinygrads lack what it imports
    except ImportError as error:
        raise KilnError(f"it is written from the internals of tinygrad 0.14, and this one differs ({error})") from error
    queue = thneed_queue.record(unit.jit, unit.arguments, unit.signature.outputs, binaries)
    path.write_bytes(thneed_file.encode(queue))


def validate(context: ExportContext, component: str, path: Path) -> None:
    from modelkiln_runtime.thneed import Thneed  # says how to install pyopencl, which only this needs

    validation = cast(NetworkValidation, context.validations[component])
    interface, runs = validation.source.interface.read(), validation_inputs(validation)
    expected = list(map(Reference(validation.source.onnx.path), runs))
    replay = Thneed(path)
    actual = [replay(**run) for run in runs]
    compare(interface, actual, expected, Tolerance.of(interface, context.tools, validation.tolerance))
    if samples.digest(replay(**runs[0])) != samples.digest(actual[0]):
        raise KilnError(f"replay: the thneed file of {component} gives other outputs once other inputs have run")
