"""The steps that check a model on its footage."""

import os
from collections.abc import Iterator, Mapping

from pipeline.plan.diagnosis import FootageDiagnosis, ParityDiagnosis
from pipeline.plan.step import Step
from pipeline.plan.units import ModelUnits
from stages.protocol.footage import DecodeFootage, Drive, DriveFootage, JudgeFootage
from stages.protocol.params import File, Record


def footage_steps(
    units: ModelUnits, diagnoses: Mapping[str, ParityDiagnosis], passed: Record[dict[str, str]]
) -> Iterator[Step]:
    footage, files = File(units.model.footage or ""), units.files
    clip, log, allowed = (files.file(f"footage/{name}") for name in ("clip.npz", "drive.npz", "tolerance.json"))
    absent = f"the footage {footage.location} is not there: bring it, or change `footage`"
    decode = DecodeFootage(footage, footage.path.name, tuple(units.warps.values()), clip)
    yield Step(units.task("fetch", "footage"), decode, refusal=None if os.path.exists(footage.location) else absent)
    compiled = {unit: units.compiled(unit) for unit in units.names}
    validated = tuple(units.task("validate", unit) for unit in compiled)
    yield Step(
        units.task("validate", "drive"),
        DriveFootage(clip, units.wiring, compiled, units.tolerance, log, allowed),
        validated,
    )
    drive = Drive(clip, log, allowed, units.wiring, units.sources)
    yield Step(
        units.task("validate", "footage"),
        JudgeFootage(drive, passed),
        diagnosis=FootageDiagnosis(drive, diagnoses),
    )
