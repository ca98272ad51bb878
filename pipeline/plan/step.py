"""A step: one run of a stage, under a task's name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from pipeline.digests import Digests
from stages.protocol.failures import StageFailure
from stages.protocol.params import Params, flatten

RunAside = Callable[[Params], None]  # runs a stage where the step's own would run, but keeps no receipt or log


class Diagnosis(Protocol):
    """Finds out more about a step's failure."""

    def applies_to(self, failure: StageFailure) -> bool: ...

    def find(self, failure: StageFailure, folder: str, run: RunAside) -> str:
        """Gives a sentence. `folder` is for its files."""


@dataclass(slots=True)
class Step:
    name: str  # the task: "<kind>:<model>" or "<kind>:<model>:<subject>"
    params: Params
    after: tuple[str, ...] = ()  # steps that must pass first, besides those that make its inputs
    refusal: str | None = None  # why it cannot run, where that is known already
    on_request: bool = False  # it runs only when its kind is spelt out, and then always
    # Its output is a folder that others read and add to. That outlives a failure, and speaks for all earlier steps.
    ships: bool = False

    # What only the disk can tell, and so not the plan:
    find_inputs: Callable[[Digests], Params] | None = None  # completes `params`, where it reads the user's own files
    foresee: Callable[[Mapping[str, str]], dict[str, str] | None] | None = (
        None  # its outputs' digests, from its inputs'
    )
    affinity: Callable[[], str] | None = None  # of steps that give the same, one runs first, for the others to reuse
    diagnosis: Diagnosis | None = None
    before_placing: Callable[[Mapping[str, str]], None] | None = None  # is told where its new outputs wait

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

    def on_disk(self, digests: Digests) -> Self:
        """With all of its inputs as they are now."""
        return replace(self, params=self.find_inputs(digests), find_inputs=None) if self.find_inputs else self
