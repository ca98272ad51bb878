"""Writes a compiled network as a thneed file, and holds the replay of that file against the reference."""

from pathlib import Path
from typing import cast

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import thneed_file
from modelkiln_runtime.run import samples
from stages.compile.artifact import load_unit
from stages.export.format import ExportContext
from stages.protocol.validate import NetworkValidation
from stages.reference import expected
from stages.validate import parity


def write(context: ExportContext, component: str, path: Path, binaries: bool) -> None:
    unit = load_unit(context.units[component], context.tools)
    unit.write(samples.sample(unit.signature))
    try:
        from stages.backend import thneed_queue  # other tinygrads lack what it imports
    except ImportError as error:
        raise KilnError(f"it is written from the internals of tinygrad 0.14, and this one differs ({error})") from error
    queue = thneed_queue.record(unit.jit, unit.arguments, unit.signature.outputs, binaries)
    path.write_bytes(thneed_file.encode(queue))


def validate(context: ExportContext, component: str, path: Path) -> dict[str, float]:
    """Returns what of the tolerance the model set itself."""
    from modelkiln_runtime.thneed import Thneed  # says how to install pyopencl, which only this needs

    validation = cast(NetworkValidation, context.validations[component])
    interface, expectations = validation.interface.read(), expected.read(validation.expected.path)
    tolerance = parity.Tolerance.of(context.tools, validation.tolerance, interface.half)
    replay, inputs = Thneed(path), expectations.samples[0].inputs
    first = samples.digest(replay(**inputs))
    parity.check(lambda inputs: replay(**inputs), {interface.main_output: interface}, expectations, tolerance)
    if samples.digest(replay(**inputs)) != first:
        raise KilnError(f"replay: the thneed file of {component} gives other outputs once other inputs have run")
    return tolerance.overrides
