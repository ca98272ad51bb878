"""What a build would do, found by walking the plan with the digests that each step would leave.

A step that must run leaves digests that nobody knows yet. They stand in under its key, so that equal work further on
is still seen to be equal.
"""

import collections
import enum
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from modelkiln_runtime.errors import KilnError
from pipeline.cache.local import CacheEntry
from pipeline.explain.causes import telling
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.state import receipts
from pipeline.state.key import Key
from pipeline.state.receipts import Receipt

Finder = Callable[[str], CacheEntry | None]
_UNKNOWN = "made by "


class Action(enum.StrEnum):
    RUN = enum.auto()
    RESTORE = enum.auto()
    MAYBE = enum.auto()  # it runs only if a step before it gives other outputs than last time


@dataclass(frozen=True)
class StepForecast:
    action: Action
    seconds: float | None  # None where nothing like it has been timed


def forecast(
    project: Project, steps: Sequence[Step], force: bool = False, remote: Finder | None = None
) -> dict[str, StepForecast]:
    """Takes steps in the order of the plan, and leaves out those that would be fresh."""
    past = {name: receipts.read(project.paths.receipt(name)) for name in project.plan.steps}
    walk = _Walk(project, force, remote)
    actions = {step.name: action for step in steps if (action := walk.visit(step, past[step.name]))}
    timings = collections.defaultdict(list)
    for name, receipt in past.items():
        if receipt and receipt.seconds:
            timings[project.plan.steps[name].params.stage].append(receipt.seconds)
    typical = {stage: statistics.median(seconds) for stage, seconds in timings.items()}

    def seconds(name: str) -> float | None:
        own = past[name]
        return own.seconds if own and own.seconds else typical.get(project.plan.steps[name].params.stage)

    return {
        name: StepForecast(action, 0 if action is Action.RESTORE else seconds(name)) for name, action in actions.items()
    }


def wall_seconds(project: Project, expected: Mapping[str, StepForecast], jobs: int) -> float:
    """The work shared among the jobs, or the longest chain of steps if that is longer."""
    ends: dict[str, float] = {}
    for name, each in expected.items():
        ends[name] = (each.seconds or 0) + max((ends.get(need, 0) for need in project.plan.needs[name]), default=0)
    return max([sum(each.seconds or 0 for each in expected.values()) / jobs, *ends.values()])


class _Walk:
    def __init__(self, project: Project, force: bool, remote: Finder | None) -> None:
        self._project, self._force, self._remote = project, force, remote
        self._files: dict[str, dict[str, str]] = {}  # an output's path -> its digests, by what follows the role
        self._actions: dict[str, Action] = {}  # by key

    def visit(self, step: Step, receipt: Receipt | None) -> Action | None:
        try:
            key, outputs = self._key(step), self._project.output_digests(step)
        except (KilnError, OSError):
            self._leave(step, dict.fromkeys(step.outputs, _UNKNOWN + step.name))
            return Action.RUN
        differences = telling(receipts.differences(receipt, key, lambda: outputs))
        if not differences and not self._force and not step.on_request:
            return None
        may_restore = step.params.cached and not self._force and not (receipt and receipt.forgotten)
        unknown = tuple(f"{role}/" for role, digest in key.inputs.items() if digest.startswith(_UNKNOWN))
        if may_restore and not unknown and (entry := self._find(key.digest)):
            self._leave(step, entry.outputs)
            return Action.RESTORE
        self._leave(
            step,
            step.foreseen_outputs(key.inputs) or {role: f"{_UNKNOWN}{key.digest} {role}" for role in step.outputs},
        )
        if (
            differences
            and not self._force
            and all(each.part == "inputs" and f"{each.name}/".startswith(unknown) for each in differences)
        ):
            return Action.MAYBE
        if may_restore and key.digest in self._actions:  # an equal step comes first, and fills the cache
            return Action.RESTORE
        return self._actions.setdefault(key.digest, Action.RUN)

    def _find(self, key: str) -> CacheEntry | None:
        return self._project.cache.find(key) or (self._remote(key) if self._remote else None)

    def _key(self, step: Step) -> Key:
        key = self._project.key(step)
        coming = {role: self._files[path] for role, path in step.inputs.items() if path in self._files}
        replaced = tuple(f"{role}/" for role in coming)
        inputs = {name: digest for name, digest in key.inputs.items() if not f"{name}/".startswith(replaced)}
        inputs |= {role + inner: digest for role, digests in coming.items() for inner, digest in digests.items()}
        return self._narrowed(step, msgspec.structs.replace(key, inputs=inputs))

    def _narrowed(self, step: Step, key: Key) -> Key:
        """Narrows a key by the cache's list of its kernels, unless the receipt has narrowed it already."""
        tuning, cache = step.params.tuning, self._project.cache
        if not tuning or not step.kernel_list or key.tuning is not tuning.entries:
            return key
        listing = cache.find(key.of_kernel_list().digest)
        return key.narrowed(cache.blob_path(listing.outputs[step.kernel_list])) if listing else key

    def _leave(self, step: Step, digests: Mapping[str, str]) -> None:
        for role, path in step.outputs.items():
            own = (name for name in digests if f"{name}/".startswith(f"{role}/"))
            self._files[path] = {name.removeprefix(role): digests[name] for name in own}
