"""How a stage failed. The pipeline decides what to do from the kind of failure, never from its message."""

import signal
from dataclasses import dataclass, field

from modelkiln_runtime.errors import KilnError

SENT_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGALRM, signal.SIGXCPU)


@dataclass(frozen=True)
class StageFailure:
    """With neither `has_wrong_values` nor `crash`, the cause is known and its words say what to do."""

    cause: str
    has_wrong_values: bool = False  # a model's outputs differ from its reference's, or are not finite
    crash: str | None = None  # names an unforeseen exception or a signal, and is equal for crashes that are alike
    is_passing: bool = False  # the machine is at fault, as when a process is killed, so another run may end otherwise
    suspects: dict[str, str] = field(default_factory=dict)  # the capabilities that may be to blame, each with why


class StageFailed(KilnError):
    """It stands for a stage, or a child process of one, that failed, on whichever machine that ran."""

    def __init__(self, failure: StageFailure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


def failure_of(error: KilnError) -> StageFailure:
    return error.failure if isinstance(error, StageFailed) else StageFailure(str(error))


def death(status: int) -> StageFailure:
    """The failure of a process that ended without a word. A negative status is a signal's number."""
    if status == -signal.SIGKILL:
        advice = "free some, or run fewer steps at once with -n"
        return StageFailure(f"it was killed, most likely for lack of memory: {advice}", is_passing=True)
    if status >= 0:
        return StageFailure(f"it ended with status {status}")
    name = signal.Signals(-status).name
    return StageFailure(f"it crashed with {name}", crash=name, is_passing=-status in SENT_FROM_OUTSIDE)
