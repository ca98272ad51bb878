"""What `verify` runs on a device: the drive, and for a cross-build the checks that its builder could not make."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache

from ..comma import state as comma
from ..errors import KilnError, first_line
from ..format import manifest
from ..format.families import Wiring, wire
from ..format.passes import Pass
from ..format.release import Release
from ..format.times import Times
from ..run import compatibility, samples
from ..run.unit import Unit
from . import drive, neighbour, replay, timing
from .consumers import Shipped
from .drive import Load
from .expected import frame_limit, read
from .parity import Case, Sliced, compare_cases
from .route import Route
from .warp_check import check_warp
from .watched import Watched

_REPLAY_GFLOP, _UNCOUNTED_GFLOP = 1000, 0.25  # for a whole replay; assumed for a call that could not be counted
_FEW_CALLS = 12  # each of three inputs meets each way of writing it
_OUTLAST_S = 300  # a 32-bit count of an Adreno's 19.2 MHz clock wraps after 224
_IDLE_S = 0.04


class _NotTimed(KilnError):
    """A unit has a time limit, which could be neither met nor missed."""

    def __init__(self, limit: str) -> None:
        super().__init__(
            f"{limit} was not checked, since {comma.SLOW_CORES}, so no pass is recorded: "
            "verify again while its screen is on"
        )


def drive_problems(release: Release, units: Mapping[str, Unit], load: Load, outlasts: bool = True) -> list[str]:
    """Drives the release's own units, and each export. What carries no drive, as a plain network, gets a few calls.

    With `outlasts`, a car's device must also give the same outputs once it has been open for some minutes.
    """
    record, problems = release.manifest, list[str]()
    groups: dict[str, Mapping[str, manifest.UnitEntry]] = {name: each.units for name, each in record.exports.items()}
    with _noting(problems, record.model), ExitStack() as stack:
        early = _Answers(units) if outlasts and record.toolchain.dev.fits_a_car else None
        start_neighbour = cache(lambda: stack.enter_context(neighbour.running(release, units)))
        for export, entries in {"": record.units, **groups}.items():
            prefix = manifest.bundled_name(export, "") if export else ""
            file = manifest.reference_file(prefix + manifest.DRIVE)
            if any(prefix + name not in units for name in entries) or (file in record.files and release.problems(file)):
                continue
            own = {name: units[prefix + name] for name in entries}
            with _noting(problems, export or record.model):
                route = Route.read(release.read(file)) if file in record.files else Route([])
                if route.legs:
                    start_neighbour()  # this device may not be the one that built it
                _drive(Shipped(own, _wiring(record), None if export else record), route, load)
        if early and not problems:
            early.outlast(compatibility.open_device(record.toolchain.device))
    return problems


@contextmanager
def _noting(problems: list[str], subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # drivers raise anything
        cause = error if isinstance(error, KilnError) else first_line(error)
        problems.append(f"{subject} fails its drive on this device: {cause}")


def _drive(shipped: Shipped, route: Route, load: Load) -> None:
    if route.legs:
        drive.check_loaded(load, (frame for frame, _ in drive.drive(shipped, route)))
        drive.drive_long(shipped, route, is_emulated=False)
        return
    for name, unit in shipped.units.items():  # this much needs no reference
        replay.check_inputs_arrive(name, unit)
        replay.check_replay(name, unit, _FEW_CALLS)


class _Answers:
    """Each unit gets two inputs, since a device that has frozen keeps giving its last output."""

    def __init__(self, units: Mapping[str, Unit]) -> None:
        self._calls = [(unit, samples.sample(unit.signature, at)) for unit in units.values() for at in (0, 2)]
        self._early = [samples.digest(unit.run(inputs)) for unit, inputs in self._calls]

    def outlast(self, opened: float) -> None:
        """The device idles before each call, as it does between a camera's frames."""
        while True:
            seconds = time.monotonic() - opened
            for (unit, inputs), right in zip(self._calls, self._early, strict=True):
                time.sleep(_IDLE_S)
                if samples.digest(unit.run(inputs)) != right:
                    raise KilnError(
                        f"replay: {seconds:.0f} s after the device was opened, the same input gives another output"
                    )
            if seconds >= _OUTLAST_S:
                return


def _wiring(record: manifest.Manifest) -> Wiring:
    return wire(record.interfaces, record.model_size, record.frame_skip)


def attempt(release: Release, units: Mapping[str, Unit]) -> tuple[dict[str, Pass], list[str]]:
    """Returns the passes and the problems. There are no passes unless every unit is given and has no problem.

    It raises KilnError if all that is lacking is a time that can be judged, so that an earlier pass is left alone.
    """
    not_timed = None
    passed, problems, entries = {}, [], release.manifest.every_unit()
    lightest = min(units, key=lambda name: entries[name].gflop or 0, default=None)
    for name, unit in units.items():
        try:
            result, gflop = _try_unit(release, name, Watched(unit, _wiring(release.manifest))), entries[name].gflop
            calls = min(drive.SEGMENT, int(_REPLAY_GFLOP / max(_UNCOUNTED_GFLOP if gflop is None else gflop, 1e-9)))
            # The builder's long replay ran on the emulator.
            if name == lightest and (problem := replay.replay_problem(unit, calls)):
                raise KilnError(f"replay: {problem}")
            passed[name] = result
        except _NotTimed as error:
            not_timed = error
        except KilnError as error:
            problems.append(f"{name} fails on this device: {error}")
        except Exception as error:  # drivers raise anything
            problems.append(f"{name} does not run on this device ({first_line(error)}): build it natively")
    for frame in release.manifest.frames() if len(passed) == len(entries) else ():
        try:
            passed[frame.units[-1]].frames.update(_time_frame(release, units, frame))
        except _NotTimed as error:
            not_timed = error
        except KilnError as error:
            return {}, [f"{frame.units[-1]} fails on this device: {error}"]
    if not_timed and not problems:
        raise not_timed
    return passed if len(passed) == len(entries) else {}, problems


def _time_frame(release: Release, units: Mapping[str, Unit], frame: manifest.Frame) -> dict[str, Times]:
    """Holds the frame to the limit that its builder could not check."""
    limit_ms = frame_limit(release.read(manifest.reference_file(frame.units[-1])))
    called, least = {name: units[name] for name in frame.units}, timing.fewest_frames(limit_ms)
    times, is_full_speed = timing.time_frames(called, _wiring(release.manifest), least=least)
    if is_full_speed:
        times.hold(limit_ms, frame.camera)
    elif limit_ms:
        raise _NotTimed("frame_ms")
    return {frame.camera: times} if is_full_speed else {}


def check_cases(unit: Watched, sliced: Sliced, cases: Iterable[Case]) -> None:
    for case in cases:
        outputs = unit.run(case.arguments)
        updated = unit.read(*(key for key in case.expected if key not in outputs))
        compare_cases(sliced, [outputs | updated], [case])


def _try_unit(release: Release, name: str, unit: Watched) -> Pass:
    entry, selftest, limit_ms = release.manifest.every_unit()[name], unit.selftest(), float("inf")
    if unit.signature.is_warp:
        camera = next(size for size in release.manifest.cameras if name.endswith(manifest.warp_unit(size)))
        check_warp(unit, camera, release.manifest.model_size)
    else:
        known, limit_ms = read(release.read(manifest.reference_file(name)))
        interfaces = release.manifest.interfaces  # a fused model names its outputs by component
        own = interfaces.get(name.rpartition(".")[2])
        check_cases(unit, {own.main_output: own} if own else interfaces, known)
    if unit.selftest() != selftest:
        raise KilnError("replay: equal inputs give different outputs")
    unit.is_strict = False
    step_ms, is_full_speed = timing.time_step(unit, has_limit=True)
    if is_full_speed:
        timing.hold_step(step_ms, limit_ms)
    if isinstance(entry, manifest.BundledUnit) and entry.holds_selftest and selftest != entry.selftest:
        raise KilnError(
            f"it rounds ties unlike the emulator, whose digest is in {entry.file}, so the fork would discard it: "
            "`verify --tune` writes a copy with this device's"
        )
    if not is_full_speed and limit_ms < float("inf"):
        raise _NotTimed("step_ms")
    return Pass(release.manifest.files[entry.file].sha256, selftest, step_ms)
