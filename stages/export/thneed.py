"""Writes a compiled network as a thneed file, and checks the replay of that file against the reference."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
from tinygrad import Tensor

from modelkiln_runtime.check.consumers import Shipped
from modelkiln_runtime.check.drive import drive
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import thneed_file
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.manifest import Checks
from modelkiln_runtime.format.thneed_file import Port, Queue
from modelkiln_runtime.run import buffers, samples
from modelkiln_runtime.run.unit import Unit
from stages import capabilities
from stages.compile.artifact import load_unit
from stages.export import framing
from stages.export.format import ExportContext
from stages.process.channel import channel
from stages.protocol.footage import FOOTAGE
from stages.protocol.validate import NetworkValidation
from stages.reference import expected
from stages.reference.expected import Arrays
from stages.validate import parity
from stages.validate.drive import judged_route


def write(context: ExportContext, component: str, interface: Interface, path: Path, binaries: bool) -> None:
    capabilities.write_thneed(load_unit(context.units[component], context.tools), interface, path, binaries)


def validate(context: ExportContext, wiring: Wiring, paths: Mapping[str, Path]) -> Checks:
    """Checks each component's file, and then drives them together, with the history on the host."""
    passed, units = ["consumer", "parity", "responds", "replay"], {}
    for component, path in paths.items():
        validation = cast(NetworkValidation, context.validations[component])
        interface, expectations = validation.interface.read(), expected.read(validation.expected.path)
        tolerance = parity.ParityTolerance.of(context.tools, validation.tolerance, {interface.main_output: interface})
        run, inputs = _loaded(path, interface), expectations.samples[0].inputs
        first = samples.digest(run(inputs))
        parity.check(run, tolerance.sliced, expectations, tolerance)
        if samples.digest(run(inputs)) != first:
            raise KilnError(f"replay: the thneed file of {component} gives other outputs once other inputs have run")
        units[component] = Unit(partial(_as_a_jit, run), validation.unit.capture.read().signature, context.tools)
    if context.course and (route := judged_route(context.course, wiring, context.tools)).legs:
        drive(Shipped(units, wiring), route, channel.progress)
        passed += ["drive", "footage"] if route.legs[-1].name == FOOTAGE else ["drive"]
    return Checks(tuple(passed), {}, context.tools.hardware, tolerance.overrides)


def _loaded(path: Path, interface: Interface) -> parity.Run:
    from modelkiln_runtime.thneed import Thneed  # this needs pyopencl, which is optional

    class Uncleared(Thneed):
        _FILLER = b"\xff"  # these bytes read as NaN; openpilot's older loader leaves such memory uncleared

    queue = thneed_file.decode(data := path.read_bytes(), path)
    framing.check_thneed(data, queue)
    _check_output(queue, interface)
    replay = Uncleared(path)
    return lambda inputs: replay(**_bound(replay.inputs, interface, inputs))


def _as_a_jit(run: parity.Run, /, **tensors: Tensor) -> dict[str, Tensor]:
    outputs = run({name: buffers.read(tensor) for name, tensor in tensors.items()})
    return {name: Tensor(output, device="NPY") for name, output in outputs.items()}


def _bound(ports: tuple[Port, ...], interface: Interface, inputs: Arrays) -> Arrays:
    """Binds inputs as openpilot's C++ runner does: by position from the last, as bytes, with every float a float32."""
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
    """Checks the last output, whose whole buffer openpilot's runner copies whatever size the file states."""
    last = queue.outputs[-1]
    if last.name != interface.main_output or queue.objects[last.id].size != last.size:
        raise KilnError(f"consumer: openpilot would read other bytes than those of {interface.main_output}")
