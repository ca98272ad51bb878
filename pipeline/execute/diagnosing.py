"""Runs a failed step's diagnosis, which finds out more by running further stages."""

import itertools
import os
from collections.abc import Callable
from functools import partial

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import place
from pipeline.execute.job import Job, cause_of, scratch_folder
from pipeline.execute.outcome import Observer
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.target.fork_servers import Cancelled
from stages.protocol.failures import StageFailed
from stages.protocol.messages import Note
from stages.protocol.params import Params

DIAGNOSE = "MODELKILN_DIAGNOSE"
_MOST_DIAGNOSES = 3  # in one build


class Diagnoser:
    def __init__(self, project: Project, observer: Observer, run: Callable[[Job], object]) -> None:
        self._project, self._observer, self._run = project, observer, run
        self._count = itertools.count()

    def explain(self, step: Step, error: KilnError | OSError) -> str:
        """A search costs several compiles, and a bad tinygrad fails every model alike, so only a few get one."""
        cause, diagnosis = cause_of(error), step.diagnosis if os.environ.get(DIAGNOSE) != "0" else None
        if not isinstance(error, StageFailed) or not diagnosis or not diagnosis.applies_to(error.failure):
            return cause
        if next(self._count) >= _MOST_DIAGNOSES:
            return f"{cause}. Run this task alone to have the node named"
        self._observer.on_update(step, Note(f"looking for the node behind this: {cause}"))
        try:
            with scratch_folder(self._project) as folder:
                return f"{cause}. {diagnosis.find(error.failure, folder, partial(self._run_stage, step.name))}"
        except Cancelled:
            return cause
        except (KilnError, OSError) as further_error:
            return f"{cause}. The search for the node failed: {cause_of(further_error)}"

    def _run_stage(self, name: str, params: Params) -> None:
        step = Step(name, params)
        with scratch_folder(self._project) as folder:
            self._run(job := Job.of(self._project, step, self._project.key(step), folder))
            for role, path in step.outputs.items():
                place(job.outputs[role], path)
