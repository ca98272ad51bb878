"""Writes a compiled network as a thneed file, and holds the replay of that file against the reference."""

from pathlib import Path
from typing import cast

import numpy as np

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import thneed_file
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.thneed_file import Port, Queue
from modelkiln_runtime.run import samples
from stages import capabilities
from stages.compile.artifact import load_unit
from stages.export.format import ExportContext
from stages.protocol.validate import NetworkValidation
from stages.reference import expected
from stages.reference.expected import Arrays
from stages.validate import parity


def write(context: ExportContext, component: str, interface: Interface, path: Path, binaries: bool) -> None:
    capabilities.write_thneed(load_unit(context.units[component], context.tools), interface, path, binaries)


def validate(context: ExportContext, component: str, path: Path) -> dict[str, float]:
    """Returns what of the tolerance the model set itself."""
    from modelkiln_runtime.thneed import Thneed  # says how to install pyopencl, which only this needs

    class Uncleared(Thneed):
        _FILLER = b"\xff"  # NaN, where openpilot's older loader leaves whatever the memory held

    validation = cast(NetworkValidation, context.validations[component])
    interface, expectations = validation.interface.read(), expected.read(validation.expected.path)
    tolerance = parity.Tolerance.of(context.tools, validation.tolerance, interface.half)
    _check_output(thneed_file.decode(path.read_bytes(), path), interface)
    replay, inputs = Uncleared(path), expectations.samples[0].inputs

    def run(inputs: Arrays) -> Arrays:
        return replay(**_bound(replay.inputs, interface, inputs))

    first = samples.digest(run(inputs))
    parity.check(run, {interface.main_output: interface}, expectations, tolerance)
    if samples.digest(run(inputs)) != first:
        raise KilnError(f"replay: the thneed file of {component} gives other outputs once other inputs have run")
    return tolerance.overrides


def _bound(ports: tuple[Port, ...], interface: Interface, inputs: Arrays) -> Arrays:
    """As openpilot's C++ runner binds them: by position from the last, as bare bytes, with every float a float32."""
    if len(ports) != len(interface.inputs):
        raise KilnError(f"consumer: openpilot supplies {len(interface.inputs)} inputs, and the file has {len(ports)}")
    bound = {}
    for port, (name, spec) in zip(reversed(ports), interface.inputs.items(), strict=True):
        supplied = inputs[name].astype("float32" if "float" in spec.dtype else spec.dtype).tobytes()
        if len(supplied) != port.size:
            raise KilnError(
                f"consumer: openpilot supplies {len(supplied)} bytes of {name}, "
                f"where the file takes {port.size} of {port.name}"
            )
        bound[port.name] = np.frombuffer(supplied, port.dtype).reshape(port.shape or ())
    return bound


def _check_output(queue: Queue, interface: Interface) -> None:
    """That runner copies the whole object of the last output, whatever size the file gives."""
    last = queue.outputs[-1]
    if last.name != interface.main_output or queue.objects[last.id].size != last.size:
        raise KilnError(f"consumer: openpilot would read other bytes than those of {interface.main_output}")
