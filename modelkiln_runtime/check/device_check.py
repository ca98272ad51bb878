"""What a cross-build must pass on its device before it may load: the checks that its builder could not make."""

from collections.abc import Mapping

from ..comma import state as comma
from ..errors import KilnError, first_line
from ..format import manifest
from ..format.camera import nv12_layout
from ..format.passes import Pass
from ..format.release import Release
from ..run import buffers
from ..run.unit import Unit
from . import replay
from .expected import read
from .parity import compare_cases
from .warp_check import check_warp, warped_by

_TIMED_RUNS = 15
_REPLAY_GFLOP = 1000


class _NotTimed(KilnError):
    """A unit has a time limit, which could be neither met nor missed."""


def attempt(release: Release, units: Mapping[str, Unit]) -> tuple[dict[str, Pass], list[str]]:
    """Returns the passes and the problems. There are no passes unless every unit is given and has no problem.

    It raises KilnError if all that is lacking is a time that can be judged, so that an earlier pass is left alone.
    """
    not_timed = None
    passed, problems, entries = {}, [], release.manifest.every_unit()
    lightest = min(units, key=lambda name: entries[name].gflop or 0, default=None)
    for name, unit in units.items():
        try:
            result = _try_unit(release, name, unit)
            calls = replay.affordable_calls(entries[name].gflop, _REPLAY_GFLOP, replay.LONG) if name == lightest else 0
            if problem := replay.replay_problem(unit, calls):  # the builder's long replay ran on the emulator
                raise KilnError(f"replay: {problem}")
            passed[name] = result
        except _NotTimed as error:
            not_timed = error
        except KilnError as error:
            problems.append(f"{name} fails on this device: {error}")
        except Exception as error:  # drivers raise anything
            problems.append(f"{name} does not run on this device ({first_line(error)}): build it natively")
    if not_timed and not problems:
        raise not_timed
    return passed if len(passed) == len(entries) else {}, problems


def _try_unit(release: Release, name: str, unit: Unit) -> Pass:
    entry, selftest, limit_ms = release.manifest.every_unit()[name], unit.selftest(), float("inf")
    if unit.signature.is_warp:
        camera = next(size for size in release.manifest.cameras if name.endswith(manifest.warp_unit(size)))
        layout, size = nv12_layout(*camera), release.manifest.model_size
        check_warp(lambda inputs: warped_by(unit, inputs), unit.signature, layout, size)
    else:
        known, limit_ms = read(release.read(manifest.reference_file(name)))
        interfaces = release.manifest.interfaces  # a fused model names its outputs by component
        own = interfaces.get(name.rpartition(".")[2])
        for case in known:
            outputs = unit.run(case.arguments)
            updated = {key: buffers.read(unit.slots[key].tensor) for key in case.expected if key not in outputs}
            compare_cases({own.main_output: own} if own else interfaces, [outputs | updated], [case])
    if unit.selftest() != selftest:
        raise KilnError("replay: equal inputs give different outputs")
    step_ms, is_full_speed = comma.timed_as_in_a_drive(lambda: unit.median_ms(_TIMED_RUNS))
    if is_full_speed and step_ms > limit_ms:
        raise KilnError(f"step_ms: a step takes {step_ms:.3g} ms, and the model's limit is {limit_ms:g}")
    if isinstance(entry, manifest.BundledUnit) and entry.holds_selftest and selftest != entry.selftest:
        raise KilnError(
            f"it rounds ties unlike the emulator, whose digest is in {entry.file}, so the fork would discard it: "
            "`verify --tune` writes a copy with this device's"
        )
    if not is_full_speed and limit_ms < float("inf"):
        raise _NotTimed(
            f"step_ms was not checked, since {comma.SLOW_CORES}, so no pass is recorded: "
            "verify again while its screen is on"
        )
    return Pass(release.manifest.files[entry.file].sha256, selftest, step_ms)
