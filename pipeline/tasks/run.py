"""Runs the chosen steps, unless the same run has shown that there is nothing to do."""

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TextIO

import msgspec
from doit.cmd_run import Run

from modelkiln_runtime.errors import KilnError
from pipeline.display.choice import progress_span
from pipeline.display.ending import end
from pipeline.display.lines import Lines
from pipeline.execute import idle
from pipeline.execute.evicting import evict
from pipeline.execute.outcome import Outcome, State
from pipeline.project import Project
from pipeline.registry.load import Registry
from pipeline.tasks.joined_report import joined_report
from pipeline.tasks.loader import NO_DATABASE, params_of
from pipeline.variables import Variables


def run_steps(
    project: Project, names: Sequence[str], settings: Mapping[str, Any], after_work: Callable[[Registry], None] = evict
) -> int:
    """Returns the exit status. `settings` are those of doit's `run`, under doit's names."""
    tuning = [name for name in names if name.partition(":")[0] == "tune"]
    rest, variables = [name for name in names if name not in tuning], project.variables
    with joined_report(project, settings) as rounds, contextlib.ExitStack() as stack:
        settings = {**settings, "outfile": rounds.stream}

        def run_round(project: Project, names: Sequence[str]) -> None:
            outcomes = _run_steps(project, names, settings, after_work)
            if project.device and project.device.change:  # the steps that it found fresh, or restored, are stale
                print(f"{project.device.change}: starting again", file=sys.stderr, flush=True)
                with Project(project.registry, project.variables) as updated:
                    outcomes = _run_steps(updated, names, settings, after_work)
            rounds.add(outcomes)

        if tuning and rest:  # a plan reads the tuning file only once, so the rest needs a new one
            with_more = project.plan.with_implied if settings.get("single") else project.plan.with_needs
            rounds.steps = len(with_more(project.plan.select(names, variables.all).steps))
            project.variables = with_share_of_progress(variables, 0, 0.5)
            run_round(project, tuning)
            if rounds.status and not settings.get("continue"):
                return rounds.status
            project = stack.enter_context(Project(project.registry, with_share_of_progress(variables, 0.5, 1)))
        run_round(project, rest or names)
    return rounds.status


def with_share_of_progress(variables: Variables, start: float, end: float) -> Variables:
    """Narrows the range of JSON progress, if there is any, to a share of it between 0 and 1."""
    if not (span := progress_span(variables)):
        return variables
    low, high = (span[1] if at == 1 else span[0] + (span[1] - span[0]) * at for at in (start, end))
    return msgspec.structs.replace(variables, progress_range=f"{low}:{high}")


def _run_steps(
    project: Project, names: Sequence[str], settings: Mapping[str, Any], after_work: Callable[[Registry], None]
) -> dict[str, Outcome]:
    params = params_of(Run, {**settings, **NO_DATABASE})
    if params["num_process"] < 0:
        raise KilnError("-n takes the number of steps to run at once")
    is_special = params["always"] or params["single"] or progress_span(project.variables)
    is_ordinary = params["reporter"] == "console" and not is_special
    if is_ordinary and (idle_run := idle.find(project, names)):
        return _report_again(project, idle_run, params["outfile"])
    from pipeline.tasks.updating import update_steps  # a run with nothing to do is spared its imports

    outcomes = update_steps(project, names, params, is_ordinary)
    if any(outcome.state not in (State.FRESH, State.SKIPPED) for outcome in outcomes.values()):
        after_work(project.registry)
    return outcomes


def _report_again(project: Project, run: idle.IdleRun, stream: TextIO) -> dict[str, Outcome]:
    (display := Lines(project.paths, stream)).begin([], run.on_demand)
    for note in run.notes:
        display.warn(note)
    end(project.paths, display, outcomes := dict.fromkeys(run.steps, Outcome(State.FRESH)))
    return outcomes
