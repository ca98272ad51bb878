"""Plays a device whose tinygrad has a fault: verifies a release, and measures the fault's effect on a drive.

The arguments are the file with the fault's code, the release, and either `verify` or the build folder of the same
model with footage that validation has not seen. The answer is the last line that it prints.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import tinygrad

from benchmarks.fault_results import INTOLERABLE
from modelkiln_runtime.check import drive
from modelkiln_runtime.check.consumers import Shipped
from modelkiln_runtime.check.route import Route
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import export_manifest
from modelkiln_runtime.format.families import wire
from modelkiln_runtime.format.manifest import DRIVE, bundled_name
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.run.unpacking import units_in
from modelkiln_runtime.verify import verify
from pipeline.plan.paths import BuildPaths
from stages.protocol.validate import OwnTolerance
from stages.reference import expected
from stages.validate.parity import ParityTolerance, cases_of


def _shipped(release: Release) -> Iterator[Shipped]:
    record = release.manifest
    wiring, files = wire(record.interfaces, record.model_size, record.frame_skip), record.every_unit().values()
    units = {name: unit for file in {each.file for each in files} for name, unit in units_in(release, file).items()}
    yield Shipped({name: units[name] for name in record.units}, wiring, record)
    for export, entry in record.exports.items():
        yield Shipped({name: units[bundled_name(export, name)] for name in entry.units}, wiring)


def effect(release: Release, unseen: BuildPaths, frames_wanted: int) -> float:
    """Drives the footage again and again for that many frames, or until the effect is intolerable."""
    leg, most = Route.read(unseen.file("expected/route.npz").path).legs[-1], 0.0
    tolerance = ParityTolerance.of(release.manifest.toolchain, OwnTolerance(), {})
    cases = {each.label: each for each in cases_of(expected.read(unseen.expected(DRIVE).path).samples, tolerance)}
    # With no limit, the drive returns what it would have refused.
    lenient = [
        replace(each, allowed={name: np.full(bounds.shape, 1e30, np.float32) for name, bounds in each.allowed.items()})
        for each in cases.values()
    ]
    for shipped in list(_shipped(release)):
        for _ in range(0, frames_wanted, leg.length):
            try:
                frames = drive.drive(shipped, Route([leg], lenient))
            except KilnError as error:  # a picture or a history is wrong, and those have no tolerance
                print(error)
                return np.inf
            for frame, case in frames:
                for name, values in frame.outputs.items():
                    right, allowed = case.expected[name], cases[case.label].allowed[name]
                    moves = np.abs(values.astype(np.float64).ravel() - right.ravel())
                    most = max(most, float((moves / np.maximum(allowed.ravel(), np.float64(1e-200))).max()))
            if most > INTOLERABLE:
                return most
    return most


if __name__ == "__main__":
    code, folder, task = sys.argv[1:]
    exec(fault := Path(code).read_text(encoding="utf-8"), vars(tinygrad))
    if task == "verify":
        print("\n" + next(iter(verify(Path(folder)).requiring_device().problems), "passed").splitlines()[0])
    else:
        with export_manifest.opened(Path(folder)) as opened:
            print(effect(opened, BuildPaths(task), drive.SEGMENT if fault else 1))
