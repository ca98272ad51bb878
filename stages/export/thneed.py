"""Writes a compiled network as a thneed file, and holds the replay of that file against onnxruntime."""

from dataclasses import replace
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import records, thneed_file
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.run import samples
from stages.compile.artifact import unit_of
from stages.protocol.request import Request
from stages.reference.network import Reference
from stages.validate.network import validation_inputs
from stages.validate.parity import Tolerance, compare


def write(request: Request, component: str, path: Path, binaries: bool) -> None:
    unit = unit_of(request, component)
    unit.write(samples.sample(unit.signature))
    try:
        from stages.backend import thneed_queue  # other tinygrads lack what it imports
    except ImportError as error:
        raise KilnError(f"it is written from the internals of tinygrad 0.14, and this one differs ({error})") from error
    queue = thneed_queue.record(unit.jit, unit.arguments, unit.signature.outputs, binaries)
    path.write_bytes(thneed_file.encode(queue))


def validate(request: Request, component: str, path: Path) -> None:
    from modelkiln_runtime.thneed import Thneed  # says how to install pyopencl, which only this needs

    prefix = f"{component}|"
    inputs = {role.removeprefix(prefix): file for role, file in request.inputs.items() if role.startswith(prefix)}
    interface = records.read(Interface, inputs["interface"])
    runs = validation_inputs(replace(request, inputs=inputs | {"capture": request.inputs[f"capture:{component}"]}))
    expected = list(map(Reference(inputs["onnx"]), runs))
    replay = Thneed(path)
    actual = [replay(**run) for run in runs]
    compare(interface, actual, expected, Tolerance.of(interface, request.tools, request.params["tolerance"]))
    if samples.digest(replay(**runs[0])) != samples.digest(actual[0]):
        raise KilnError(f"replay: the thneed file of {component} gives other outputs once other inputs have run")
