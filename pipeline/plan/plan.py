"""All the steps of a registry for one target, and the choosing of some by name or by shard."""

import fnmatch
import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run import host
from pipeline.plan.paths import Paths
from pipeline.plan.step import Step
from pipeline.registry.load import Registry
from pipeline.target.target import Target
from pipeline.text import suggest
from pipeline.variables import Variables


@dataclass(frozen=True)
class Shard:
    number: int
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise KilnError(f"shard is a share such as 2/5, counted from 1, not {text!r}")
        return cls(int(match[1]), int(match[2]))

    def has(self, model: str) -> bool:
        return int.from_bytes(hashlib.sha256(model.encode()).digest()) % self.count == self.number - 1


DEFAULT_TASK = "release"


@dataclass(frozen=True)
class Selection:
    steps: list[Step]
    skipped: list[str]  # models that are on demand, and were not named


@dataclass(frozen=True)
class Plan:
    steps: dict[str, Step]  # each after all that it needs
    needs: dict[str, list[str]]
    on_demand: frozenset[str]
    shard: Shard | None = None  # only its models are ever selected
    notes: tuple[str, ...] = ()  # what a build tells the user before it begins

    def groups(self) -> dict[str, list[str]]:
        """Every level of a name is a group: `compile` and `compile:sc2` both hold `compile:sc2:vision`."""
        groups: dict[str, list[str]] = {}
        for name in self.steps:
            level = name
            while level := level.rpartition(":")[0]:
                groups.setdefault(level, []).append(name)
        return groups

    def select(self, patterns: Sequence[str], everything: bool = False) -> Selection:
        """The steps that these names, groups and patterns stand for. With none, the releases."""
        names = {name: [name] for name in self.steps} | self.groups()
        chosen: dict[str, Step] = {}
        skipped: dict[str, None] = {}
        for pattern in patterns or [DEFAULT_TASK]:
            steps = [self.steps[name] for name in _matching(pattern, names)]
            steps = [step for step in steps if not step.on_request or pattern.startswith(step.kind)]
            named = pattern.split(":")[1:2]
            passed_over = frozenset() if everything else self.on_demand.difference(named)
            wanted = [step for step in steps if step.model not in passed_over]
            skipped |= dict.fromkeys(step.model for step in steps if step.model in passed_over)
            if patterns and not wanted:
                raise KilnError(
                    f"there is nothing to do for {pattern}: its models are on demand, so name one or add all=true"
                )
            chosen |= {step.name: step for step in wanted}
        models = {step.model for step in chosen.values()}
        is_ours = self.shard.has if self.shard else lambda model: True
        return Selection(
            [step for step in chosen.values() if is_ours(step.model)],
            [model for model in skipped if model not in models and is_ours(model)],
        )

    def with_implied(self, steps: Sequence[Step]) -> list[Step]:
        """These steps, after those that even `--single` does not skip."""
        needs = {need for step in steps for need in self.needs[step.name]} - {step.name for step in steps}
        return [*(self.steps[need] for need in sorted(needs) if self.steps[need].params.is_implied), *steps]

    def with_needs(self, steps: Iterable[Step]) -> list[Step]:
        """These steps and all that they need, in an order in which they can run."""
        wanted = {step.name for step in steps}
        for name in reversed(self.steps):
            if name in wanted:
                wanted.update(self.needs[name])
        return [step for name, step in self.steps.items() if name in wanted]


def make_plan(registry: Registry, target: Target, variables: Variables) -> Plan:
    # These import every stage's parameters, which a run with nothing to do is spared.
    from pipeline.plan.model_steps import ModelSteps
    from pipeline.plan.optimizing import Optimizing
    from pipeline.plan.units import ModelUnits

    paths = Paths(registry.root, target.name)
    optimizing = Optimizing.of(target, registry.root, variables.minutes)
    elsewhere = "a cluster" if variables.cluster else target.ssh and not target.cross and target.ssh.host
    timed_on = (lambda: elsewhere) if elsewhere else host.cpu_name
    models = (ModelUnits(model, target, paths, optimizing, timed_on) for model in registry.models.values())
    steps = {step.name: step for units in models for step in ModelSteps(units, paths)}
    makers = {path: name for name, step in steps.items() for path in step.outputs.values()}
    needs = {
        name: list(dict.fromkeys([*(makers[path] for path in step.inputs.values() if path in makers), *step.after]))
        for name, step in steps.items()
    }
    on_demand = frozenset(name for name, model in registry.models.items() if model.entry.on_demand)
    shard = None if variables.shard is None else Shard.parse(variables.shard)
    return Plan(steps, needs, on_demand, shard, optimizing.notes)


def merged(plans: Sequence[Plan]) -> Plan:
    """Returns one plan with the names of all these, for listing and choosing. Its steps are not to be run."""
    steps = {name: step for plan in plans for name, step in plan.steps.items()}
    needs = {name: list(dict.fromkeys(need for plan in plans for need in plan.needs.get(name, ()))) for name in steps}
    return Plan(steps, needs, frozenset().union(*(plan.on_demand for plan in plans)), plans[0].shard)


def _matching(pattern: str, names: dict[str, list[str]]) -> list[str]:
    if not names:
        raise KilnError(f"there is nothing to do for {pattern}: the registry has no models")
    if pattern in names:
        return names[pattern]
    is_match = re.compile(fnmatch.translate(pattern)).match
    if matches := [step for name, steps in names.items() if is_match(name) for step in steps]:
        return matches
    if f"{DEFAULT_TASK}:{pattern}" in names:
        raise KilnError(f"{pattern} is a model, not a task: did you mean {DEFAULT_TASK}:{pattern}?")
    level = [name for name in names if name.count(":") == pattern.count(":")]
    raise KilnError(f"no task matches {pattern}: {suggest(pattern, level or names)}")
