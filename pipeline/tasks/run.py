"""Runs the chosen steps, unless the same run has shown that there is nothing to do."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from doit.cmd_run import Run

from modelkiln_runtime.errors import KilnError
from pipeline.display.choice import progress_span
from pipeline.display.ending import end, output_stream
from pipeline.display.lines import Lines
from pipeline.execute import idle
from pipeline.execute.evicting import evict
from pipeline.execute.outcome import Outcome, State
from pipeline.project import Project
from pipeline.registry.load import Registry
from pipeline.tasks.loader import NO_DATABASE, params_of


def run_steps(
    project: Project, names: Sequence[str], settings: Mapping[str, Any], after_work: Callable[[Registry], None] = evict
) -> int:
    """Returns the exit status. `settings` are those of doit's `run`, under doit's names."""
    tuning = [name for name in names if name.partition(":")[0] == "tune"]
    if tuning and (rest := [name for name in names if name not in tuning]):  # a plan reads the tuning file only once
        if (status := run_steps(project, tuning, settings, after_work)) and not settings.get("continue"):
            return status
        with Project(project.registry, project.variables) as tuned:
            return status | run_steps(tuned, rest, settings, after_work)
    status = _run_steps(project, names, settings, after_work)
    if project.device and project.device.change:  # the steps that it found fresh, or restored, are stale after all
        print(f"{project.device.change}: starting again", file=sys.stderr, flush=True)
        with Project(project.registry, project.variables) as updated:
            return _run_steps(updated, names, settings, after_work)
    return status


def _run_steps(
    project: Project, names: Sequence[str], settings: Mapping[str, Any], after_work: Callable[[Registry], None]
) -> int:
    params = params_of(Run, {**settings, **NO_DATABASE})
    if params["num_process"] < 0:
        raise KilnError("-n takes the number of steps to run at once")
    is_special = params["always"] or params["single"] or progress_span(project.variables)
    is_ordinary = params["reporter"] == "console" and not is_special
    if is_ordinary and (idle_run := idle.find(project, names)):
        _report_again(project, idle_run, params["outfile"])
        return 0
    from pipeline.tasks.updating import update_steps  # a run with nothing to do is spared its imports

    outcomes = update_steps(project, names, params, is_ordinary)
    if any(outcome.state not in (State.FRESH, State.SKIPPED) for outcome in outcomes.values()):
        after_work(project.registry)
    return int(any(outcome.state in (State.FAILED, State.SKIPPED) for outcome in outcomes.values()))


def _report_again(project: Project, run: idle.IdleRun, file: Any) -> None:
    with output_stream(file) as stream:
        (display := Lines(project.paths, stream)).begin([], run.on_demand)
        for note in run.notes:
            display.warn(note)
        end(project.paths, display, dict.fromkeys(run.steps, Outcome(State.FRESH)))
