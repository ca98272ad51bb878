"""validate:<model>:drive and validate:<model>:long: the drive of a model's own units. Exports share its parts."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

from modelkiln_runtime.check import drive
from modelkiln_runtime.check.consumers import Shipped
from modelkiln_runtime.check.route import Leg, Route
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.manifest import FORMAT_VERSION, Manifest
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run import samples
from stages.compile.artifact import load_unit, open_device_for, with_used_memory
from stages.process.channel import channel
from stages.protocol.compile import Compiled
from stages.protocol.drive import Course, DriveLong, Driven, DriveOutputs, DriveUnits, OwnUnits
from stages.protocol.footage import FOOTAGE
from stages.protocol.messages import Context
from stages.protocol.validate import Answer
from stages.reference import expected
from stages.validate import timing
from stages.validate.parity import ParityTolerance, cases_of


@dataclass(frozen=True)
class DriveResults:
    """Both tables are by unit."""

    passed: dict[str, tuple[str, ...]]
    answers: dict[str, dict[str, Answer]]


def run(params: DriveUnits | DriveLong, context: Context) -> None:
    own = params.own
    if isinstance(params, DriveLong):
        load = cache(lambda: _load(own, context))
        params.frames.write(long(load, own.course, context.tools))
        timing.whole_frames(load, params.timing, context.tools, open_device_for(context, own.units.values()))
        return
    shipped = _load(own, context)
    drive.check_together(shipped.units, {name: each.capture.read().digest for name, each in own.units.items()})
    found = short(shipped, own.course, own.units.values(), params.outputs, context.tools)
    passed = {name: ("together", *found.passed.get(name, ())) for name in own.units}
    params.driven.write(Driven({name: each.artifact.sha256 for name, each in own.units.items()}, passed, found.answers))


def short(
    shipped: Shipped, course: Course, units: Iterable[Compiled], outputs: DriveOutputs, tools: Toolchain
) -> DriveResults:
    route, found = judged_route(course, shipped.wiring, tools), DriveResults({}, {})
    captures = [unit.capture.read() for unit in units]
    with with_used_memory(tools, captures[0].capabilities):
        judged = drive.drive(shipped, route, channel.progress)
    for leg in route.legs:
        for name in shipped.called(leg.camera):
            found.passed[name] = ("drive", "footage") if leg.name == FOOTAGE else ("drive",)
    inputs = {leg.name: _digest(leg) for leg in route.legs}
    for frame, case in (each for each in judged if each[0].number in each[0].leg.milestones):
        answers = found.answers.setdefault(shipped.called(frame.leg.camera)[-1], {})
        answers[f"{case.label} {inputs[frame.leg.name]:.16}"] = Answer.of(frame.outputs, case.allowed)
    legs = [leg for leg in route.legs if leg.name != FOOTAGE]  # footage is large, and may be private
    Route(legs, [case for case in route.cases if not case.label.endswith(FOOTAGE)]).write(outputs.for_the_device.path)
    architectures = " ".join(capture.architecture for capture in captures)
    outputs.architecture.write(hashlib.sha256(architectures.encode()).hexdigest())
    return found


def _digest(leg: Leg) -> str:
    desires = {} if leg.desires is None else {"desires": leg.desires}
    return samples.digest({"": leg.scenes, "matrices": leg.matrices, **leg.given, **desires})


def long(load: Callable[[], Shipped], course: Course, tools: Toolchain) -> int:
    route = Route.read(course.route.path)
    return drive.drive_long(load(), route, tools.cross, channel.progress) if route.legs else 0


def judged_route(course: Course, wiring: Wiring, tools: Toolchain) -> Route:
    tolerance = ParityTolerance.of(tools, course.tolerance, wiring.interfaces)
    frames = tolerance.judged(expected.read(course.expected.path).samples)
    held = {each.label for each in frames}  # a late count may overflow, and the model need not be meant for it
    legs = Route.read(course.route.path).legs
    legs = [leg for leg in legs if not leg.begins or held.issuperset(map(leg.label, range(leg.length)))]
    return Route(legs, cases_of(frames, tolerance))


def _load(own: OwnUnits, context: Context) -> Shipped:
    open_device_for(context, own.units.values())
    wiring = own.course.wiring.read()
    unreleased = Manifest(
        format_version=FORMAT_VERSION,
        model="",
        target="",
        family=wiring.family,
        synthetic=False,
        behavior_version=None,
        frame_skip=wiring.frame_skip,
        model_size=wiring.model_size,
        cameras=(),
        toolchain=context.tools,
        tinygrad_commit=None,
        sources={},
        interfaces=wiring.interfaces,
        units={},
        files={},
    )
    return Shipped({name: load_unit(each, context.tools) for name, each in own.units.items()}, wiring, unreleased)
