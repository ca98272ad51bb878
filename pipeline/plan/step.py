"""A step: one run of a stage, under a task's name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from pipeline.digests import Digests
from stages.protocol.failures import StageFailure
from stages.protocol.params import Params, flatten

RunStage = Callable[[Params], None]  # runs a stage on the failed step's machine, and keeps no receipt or log


class Diagnosis(Protocol):
    """Finds out more about a step's failure."""

    def applies_to(self, failure: StageFailure) -> bool: ...

    def find(self, failure: StageFailure, folder: str, run: RunStage) -> str:
        """Returns a sentence for the user. It may write to `folder`."""


@dataclass
class Step:
    """A plain step is all in its parameters. The few kinds that differ from it are subclasses."""

    on_request: ClassVar[bool] = False  # it runs only when its kind is spelt out, and then always
    has_affinity: ClassVar[bool] = False

    name: str  # the task: "<kind>:<model>" or "<kind>:<model>:<subject>"
    params: Params
    after: tuple[str, ...] = ()  # steps that must pass first, besides those that make its inputs
    refusal: str | None = None  # why it cannot run, if the plan knows that already
    diagnosis: Diagnosis | None = None

    # `params`, as `flatten` gives them:
    inputs: dict[str, str] = field(init=False)
    outputs: dict[str, str] = field(init=False)
    values: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        flat = flatten(self.params)
        self.inputs, self.outputs, self.values = flat.inputs, flat.outputs, flat.values

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def model(self) -> str:
        return self.name.split(":")[1]

    @property
    def kernel_list(self) -> str | None:
        """The name of the output that tells which tuning entries it depends on, if it is given any."""
        if not (tuning := self.params.tuning) or not tuning.entries:
            return None
        return next(name for name, path in self.outputs.items() if path == tuning.kernels.location)

    def with_found_inputs(self, digests: Digests) -> "Step":
        """The same step, with the inputs that only the disk can tell."""
        return self

    def foreseen_outputs(self, inputs: Mapping[str, str]) -> dict[str, str] | None:
        """The digests of its outputs, where those of its inputs tell them without a run."""
        return None

    def affinity(self) -> str | None:
        """Steps with equal affinities can reuse each other's work. Ask only once the step's inputs exist."""
        return None
