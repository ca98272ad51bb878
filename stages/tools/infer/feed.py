"""Reads footage as the steps that it makes for one model."""

from collections.abc import Iterator
from pathlib import Path

from stages.footage.inputs import StepInputs, views_of
from stages.footage.recording import Recording
from stages.protocol.footage import Overrides
from stages.protocol.subject import Subject
from stages.tools.infer.step import Step


def steps(footage: Path, overrides: Overrides, subject: Subject) -> tuple[Iterator[Step], list[str]]:
    """Returns the steps, and the list in which they note what was assumed."""
    wiring = subject.wiring
    recording = Recording(footage, views := views_of(wiring), overrides)
    inputs = StepInputs(recording, wiring, subject.cameras)

    def each() -> Iterator[Step]:
        for index, moment in enumerate(recording):
            is_pictured = not index or bool(moment.shots[views[0]].picture.file)  # a video has too many frames
            frames, matrices = inputs.frames(moment), inputs.matrices(moment)
            yield Step(inputs.camera(moment), frames, matrices, inputs.keywords(moment), is_pictured)

    return each(), recording.notes
