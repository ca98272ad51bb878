"""Turns the judged frames of a failed drive into a component's samples, for the search for the failing node."""

from modelkiln_runtime.check.parity import ParityError
from modelkiln_runtime.errors import KilnError
from stages.footage.clip import DriveLog
from stages.footage.judge import components
from stages.protocol.footage import FindFailedFrames
from stages.protocol.messages import Context
from stages.reference import expected


def run(params: FindFailedFrames, context: Context) -> None:
    for name, judged in components(params.drive, DriveLog.read(params.drive.log.path)):
        try:
            judged.errors()
        except ParityError:
            params.component.write(name)
            expected.write(params.expected.path, expected.Expectations(judged.expected, [], [], []))
            return
    raise KilnError("no component failed again")
