"""A step's differences from its receipt, in words."""

import os
from collections.abc import Iterable, Mapping, Sequence

from pipeline.digests import ABSENT
from pipeline.explain import tinygrads
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.state.receipts import Difference
from pipeline.text import change, counted, some_of
from stages.protocol.params import subject_of


def telling(differences: Iterable[Difference]) -> list[Difference]:
    """Once anything else differs, a step is given every model's tuning entries, which is no cause of its own."""
    found = list(differences)
    return [each for each in found if each.part != "tuning"] or found


class Causes:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._tinygrads: dict[str, str] = {}  # every step would repeat the comparison

    def maker(self, step: Step, difference: Difference) -> str | None:
        """The step that writes the input which differs."""
        if difference.part != "inputs" or not (path := _file(step.inputs, difference.name)):
            return None
        plan = self._project.plan
        for need in plan.needs[step.name]:
            if any(f"{path}/".startswith(f"{output}/") for output in plan.steps[need].outputs.values()):
                return need
        return None

    def words(self, step: Step, differences: Sequence[Difference]) -> tuple[str, ...]:
        gone = tuple(f"{each.name}/" for each in differences if each.new == ABSENT)  # a folder speaks for its files
        return tuple(dict.fromkeys(self._word(step, each) for each in differences if not each.name.startswith(gone)))

    def _word(self, step: Step, difference: Difference) -> str:
        name, missing = difference.name, difference.new in (None, ABSENT)
        match difference.part:
            case "receipt":
                return name
            case "stage" | "code":
                return "modelkiln's own code changed"
            case "inputs" if maker := self.maker(step, difference):
                return f"its input from {maker} {'is new' if difference.old is None else 'changed'}"
            case "inputs" if path := _file(self._project.inputs(step), name):
                return f"{self._shown(path)} {'is missing' if missing else 'changed'}"
            case "inputs":
                return f"it no longer takes {subject_of(name)}"
            case "outputs" if path := _file(step.outputs, name):
                fate = "is missing" if missing else "was edited"
                return f"the output {fate}: {self._shown(path)}"
            case "tuning":
                return "the tuning of its kernels changed"
            case "toolchain" if name == "tinygrad" and difference.old:
                if difference.old not in self._tinygrads:
                    self._tinygrads[difference.old] = self._tinygrad(difference)
                return self._tinygrads[difference.old]
        return change(name.removeprefix("libraries."), difference.old, difference.new)

    def _tinygrad(self, difference: Difference) -> str:
        if (old := tinygrads.recall(self._project.paths, difference.old)) is None:
            return change("tinygrad", difference.old, difference.new)
        names = tinygrads.differing(old, self._project.toolchains.tinygrad_files())
        return f"tinygrad: {counted(len(names), 'file differs', 'files differ')} ({some_of(names)})"

    def _shown(self, path: str) -> str:
        return path.removeprefix(f"{self._project.registry.root}/")


def _file(paths: Mapping[str, str], name: str) -> str | None:
    """A digest's name is a role, or a role and a path inside its folder."""
    for role, path in paths.items():
        if f"{name}/".startswith(f"{role}/"):
            return os.path.normpath(path + name.removeprefix(role))
    return None
