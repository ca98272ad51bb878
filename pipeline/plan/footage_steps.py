"""The steps that check a model on its footage."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pipeline.plan.diagnosis import FootageDiagnosis
from pipeline.plan.step import Step
from stages.protocol.footage import DecodeFootage, Drive, DriveFootage, JudgeFootage
from stages.protocol.params import File, Record
from stages.protocol.validate import OwnTolerance

if TYPE_CHECKING:
    from pipeline.plan.model_steps import ModelSteps


def footage_steps(steps: "ModelSteps", tolerance: OwnTolerance, passed: Record[dict[str, str]]) -> Iterator[Step]:
    footage, files = File(steps.model.footage or ""), steps.files
    clip, log, allowed = (files.file(f"footage/{name}") for name in ("clip.npz", "drive.npz", "tolerance.json"))
    absent = f"the footage {footage.location} is not there: bring it, or change `footage`"
    decode = DecodeFootage(footage, footage.path.name, tuple(steps.warps.values()), clip)
    yield Step(steps.task("fetch", "footage"), decode, refusal=None if os.path.exists(footage.location) else absent)
    units = {unit: steps.compiled(unit) for unit in steps.units}
    validated = tuple(steps.task("validate", unit) for unit in units)
    yield Step(
        steps.task("validate", "drive"), DriveFootage(clip, steps.wiring, units, tolerance, log, allowed), validated
    )
    drive = Drive(clip, log, allowed, steps.wiring, steps.sources)
    yield Step(
        steps.task("validate", "footage"),
        JudgeFootage(drive, passed),
        diagnosis=FootageDiagnosis(drive, steps.diagnoses),
    )
