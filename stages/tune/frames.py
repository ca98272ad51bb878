"""Part of tune:<model>: times whole frames of one variant's files, loaded as their consumer loads them."""

import hashlib
from collections.abc import Iterator, Mapping

from modelkiln_runtime.check.consumers import Shipped
from modelkiln_runtime.check.timing import time_frames
from modelkiln_runtime.run.unit import Unit
from stages import capabilities
from stages.compile.artifact import load_unit, open_device_for
from stages.export.format import PickleExport, export_of
from stages.export.validate import load_units
from stages.process.channel import channel
from stages.protocol.capabilities import Capability
from stages.protocol.compile import Compiled
from stages.protocol.messages import Context
from stages.protocol.tune import TimeVariant, VariantTime
from stages.protocol.validate import Launch
from stages.validate.timing import frame_units

_SECONDS = 0.5


def run(params: TimeVariant, context: Context) -> None:
    wiring, total_ms, launches = params.wiring.read(), 0.0, list[list[Launch]]()
    can_count = Capability.KERNEL_COUNTS in params.capabilities.read()
    for units in _loaded(params, context):
        frames = (frame_units(Shipped(units, wiring), camera) for camera in params.cameras or [(0, 0)])
        for called in {tuple(each): each for each in frames if each}.values():
            with channel.alone():  # noise only ever adds, so the fastest frame tells builds apart best
                total_ms += time_frames(called, wiring, _SECONDS)[0].fastest_ms
            launches += (capabilities.list_launches(unit.jit) for unit in called.values() if can_count)
    kernels = hashlib.sha256(repr(launches).encode()).hexdigest() if can_count else None
    params.time.write(VariantTime(total_ms, kernels))


def _loaded(params: TimeVariant, context: Context) -> Iterator[dict[str, Unit]]:
    def alone(units: Mapping[str, Compiled]) -> dict[str, Unit]:
        open_device_for(context, units.values())
        return {name: load_unit(each, context.tools) for name, each in units.items()}

    if params.units:
        yield alone(params.units)
    for each in params.exports:
        if isinstance(export := export_of(each), PickleExport):
            yield load_units(each, context, export, each.bundle.subject.read())[0]
        else:  # its file holds the kernels of these units
            yield alone({name: validation.unit for name, validation in each.bundle.validations.items()})
