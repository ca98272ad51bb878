"""Moves a step's new outputs to their places under artifacts/, and harms no file that modelkiln did not write."""

import os

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import remove
from pipeline import own_files
from pipeline.dead_outputs import dropped_outputs
from pipeline.execute.job import Job
from pipeline.plan.release_step import ReleaseStep
from pipeline.plan.step import Step
from pipeline.project import Project
from stages.protocol.messages import Note


class OutputPlacer:
    def __init__(self, project: Project, skips_dependencies: bool) -> None:
        self._project, self._skips_dependencies = project, skips_dependencies

    def place(self, job: Job) -> None:
        step = job.step
        if isinstance(step, ReleaseStep):
            self._swap_release(step, job)
            return
        for role, path in step.outputs.items():
            if os.path.isdir(path) or os.path.islink(path):  # later steps would take any other file there for an output
                own = self._project.written_by(step, path) | own_files.names_in(job.outputs[role])
                if others := own_files.others_at(path, own):
                    raise own_files.in_the_way(others[0], "this step's output")
        for role, path in step.outputs.items():
            own_files.move_in(job.outputs[role], path)
        for dropped in dropped_outputs(self._project, step):
            own_files.remove_own(*dropped)

    def discard(self, step: Step) -> None:
        """Removes a failed step's receipt and earlier outputs, so that nothing builds on them. A release stays."""
        paths = () if isinstance(step, ReleaseStep) else step.outputs.values()
        own = {path: self._project.written_by(step, path) for path in paths}
        own.update(dropped_outputs(self._project, step))
        remove(self._project.paths.receipt(step.name))
        for path, names in own.items():
            own_files.remove_own(path, names)

    def stale_dependency(self, step: Step) -> str | None:
        """A skipped step that forbids a release, whose manifest would name other settings than were built."""
        if not isinstance(step, ReleaseStep) or not self._skips_dependencies:
            return None
        earlier = (each for each in self._project.plan.with_needs([step]) if each.name != step.name)
        return next((each.name for each in earlier if not self._project.is_fresh(each)), None)

    def _swap_release(self, step: ReleaseStep, job: Job) -> None:
        if skipped := self.stale_dependency(step):
            raise KilnError(f"{skipped} is stale: build again, without skipping steps")
        (new,) = job.outputs.values()
        users_files = own_files.to_keep(new, step.folder, self._project.written_by(step, step.folder))
        step.remember_replaced(new)
        own_files.swap_in(new, step.folder, users_files)
        if shown := [name for name in users_files if not name.startswith(".")]:
            job.on_update(Note(f"kept what is no part of the release: {', '.join(shown)}"))
