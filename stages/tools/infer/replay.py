"""Steps one model through the footage, under its own tinygrad, and writes down what it gives."""

import dataclasses
import itertools
from collections.abc import Iterator

from modelkiln_runtime.run.outputs import OutputParser
from stages.footage.feedback import Feedback
from stages.process.channel import channel
from stages.protocol.infer import Replay
from stages.protocol.messages import Context
from stages.protocol.subject import Subject
from stages.tools.infer import outputs, tape
from stages.tools.infer.runners import runner
from stages.tools.infer.step import Step

_LEAD_IN = 4  # extra calls on the first picture, so that the model's earlier frame is not blank


def run(params: Replay, context: Context) -> tuple[str, ...]:
    subject = Subject.at(params.release.path)
    wiring, (steps, notes) = subject.wiring, _steps(params, subject)
    model = runner(subject, (first := next(steps)).camera)
    feedback, parse = Feedback(wiring, params.overrides.inputs), OutputParser(wiring.interfaces)
    with params.outputs.path.open("wb") as file:
        for index, logged in enumerate(itertools.chain([first], steps)):
            channel.progress(index, None, "frames")
            step = dataclasses.replace(logged, keywords=logged.keywords | feedback.inputs())
            for _ in range(1 + _LEAD_IN if wiring.driving and not index else 1):
                raw = model.step(step)
            if feedback.names:
                feedback.take(parse(raw))
            outputs.append(file, subject, raw, model.seen(step) if step.is_pictured else None)
    return tuple(notes)


def _steps(params: Replay, subject: Subject) -> tuple[Iterator[Step], list[str]]:
    """The notes are complete once the steps have run out."""
    if params.is_tape:
        return tape.read(params.footage.path), []
    from stages.tools.infer import feed  # a device that is given a tape need not have Pillow

    return feed.steps(params.footage.path, params.overrides, subject)
