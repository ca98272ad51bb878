"""Decodes the footage into a tape, for a device that is reached over SSH."""

from stages.protocol.infer import MakeTape
from stages.protocol.messages import Context
from stages.protocol.subject import Subject
from stages.tools.infer import feed, tape


def run(params: MakeTape, context: Context) -> tuple[str, ...]:
    subject = Subject.at(params.release.path)
    steps, notes = feed.steps(params.footage.path, params.overrides, subject)
    tape.write(params.tape.path, steps, subject.picture_shape)
    return tuple(notes)
