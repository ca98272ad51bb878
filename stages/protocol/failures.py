"""How a stage failed. The pipeline decides what to do from the kind of failure, never from its message."""

from dataclasses import dataclass

from modelkiln_runtime.errors import KilnError


@dataclass(frozen=True)
class StageFailure:
    """With neither `has_wrong_values` nor `crash`, the cause is known and its words say what to do."""

    cause: str
    has_wrong_values: bool = False  # a model's outputs differ from its reference's, or are not finite
    crash: str | None = None  # names an unforeseen exception or a signal, and is equal for crashes that are alike


class StageFailed(KilnError):
    """The pipeline raises it for a stage that failed, on whichever machine that ran."""

    def __init__(self, failure: StageFailure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


def failure_of(error: KilnError) -> StageFailure:
    return error.failure if isinstance(error, StageFailed) else StageFailure(str(error))
