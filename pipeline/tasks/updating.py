"""Brings the chosen steps up to date, with doit as the scheduler."""

import collections
import contextlib
import os
import sys
from collections.abc import Collection, Sequence
from typing import Any

from doit.cmd_run import Run
from doit.reporter import ZeroReporter
from doit.task import Task

from modelkiln_runtime.errors import KilnError
from pipeline.cluster import needing_dask
from pipeline.dead_outputs import refuse_overwriting
from pipeline.display.choice import display_for
from pipeline.display.ending import end, output_stream
from pipeline.display.timeline import Recorder
from pipeline.execute import idle
from pipeline.execute.batches import batches
from pipeline.execute.build import Build, BuildOptions, exclusive
from pipeline.execute.executors import Executors
from pipeline.execute.footage import bring_for
from pipeline.execute.outcome import Observer, Outcome, State
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.tasks.loader import Loader, StepAction
from stages.protocol.machine import cores
from stages.protocol.params import Uses

_THREADS_PER_JOB = 4  # so that steps which wait for a lock or for memory leave no core idle
_SPARE_THREADS = 12  # each model of an architecture holds one while it waits for the long drive


def update_steps(project: Project, names: Sequence[str], params: Any, is_ordinary: bool) -> dict[str, Outcome]:
    """`params` are those of doit's `run`. Only an ordinary run is remembered if it had nothing to do."""
    plain = params["reporter"] == "console"  # any other reporter of doit's gets the output to itself
    selection = project.plan.select(names, project.variables.all)
    steps = (project.plan.with_implied if params["single"] else project.plan.with_needs)(selection.steps)
    options = BuildOptions(params["num_process"] or cores(), params["continue"], params["always"], params["single"])
    if needs_device := any(step.params.uses is Uses.DEVICE for step in steps):
        project.toolchains[Uses.DEVICE]  # a missing device or compiler is one error, not one for each step
    bring_for(project, steps)
    with output_stream(params["outfile"] if plain else os.devnull) as stream:
        observer = Recorder(project, display_for(project, stream, options.jobs, options.force))
        executors = Executors(project, options.jobs, observer.warn, steps)
        if needs_device and executors.remote and (address := project.variables.cluster):
            if not project.registry.settings.cache.push_footage and any(step.params.holds_footage for step in steps):
                raise KilnError(
                    "a cluster would send frames of your `footage` through the remote cache: "
                    "set `push_footage: true` under `cache`, or build without cluster="
                )
            with needing_dask():
                from pipeline.cluster.executor import ClusterExecutor
            executors.add(ClusterExecutor(project, address, executors.remote, executors.stopping))
        # doit's process mode hangs when a worker is killed, so it uses threads. Stages have processes of their own.
        threads = executors.slots * _THREADS_PER_JOB + _SPARE_THREADS
        params.update(par_type="thread", num_process=threads if executors.slots > 1 else 0)
        params.update({"reporter": _Silent, "outfile": sys.stdout} if plain else {})
        params.update(single=False)  # the steps are chosen already, and doit would drop the order among them
        build = Build(project, observer, options, executors)
        with contextlib.closing(executors), exclusive(project, observer), contextlib.closing(build):
            observer.begin(steps, selection.skipped)
            for note in project.plan.notes:
                observer.warn(note)
            if project.plan.shard and not steps:  # no failure: one job of a matrix may well be left with nothing
                observer.warn(f"the shard {project.variables.shard} holds none of these models")
            outcomes = _execute(project, steps, build, executors, observer, params)
    if is_ordinary and not executors.pushes and all(each.state is State.FRESH for each in outcomes.values()):
        idle.remember(project, names, steps, selection.skipped)
    return outcomes


def _execute(
    project: Project,
    steps: list[Step],
    build: Build,
    executors: Executors,
    observer: Observer,
    params: Any,
) -> dict[str, Outcome]:
    outcomes = dict.fromkeys((step.name for step in steps), Outcome(State.SKIPPED))
    unfinished = collections.defaultdict[str, set[str]](set)  # by model
    for step in steps:
        unfinished[step.model].add(step.name)

    def record(step: Step, outcome: Outcome) -> Outcome:
        outcomes[step.name] = outcome
        observer.finished(step, outcome)
        if outcome.state not in (State.FAILED, State.SKIPPED):
            unfinished[step.model].discard(step.name)
        if not unfinished[step.model] and not executors.pushes:  # a push may still be reading the model's files
            build.compactor.pack(step.model)
        return outcome

    def is_fresh(step: Step) -> bool:
        if fresh := build.take_if_fresh(step):
            record(step, Outcome(State.FRESH))
        return fresh

    def task_of(step: Step, batch: Collection[str]) -> Task:
        needs = [name for name in project.plan.needs[step.name] if name in batch]
        action = StepAction(step, lambda step: record(step, build.update(step)))
        return Task(step.name, [action], task_dep=needs, uptodate=[lambda: is_fresh(step)])

    waiting = {step.name: step for step in steps}
    try:
        # doit takes longer over a fresh step than the check does. Only its own reporters need it to see them.
        for step in steps if params["reporter"] is _Silent else ():
            if waiting.keys().isdisjoint(project.plan.needs[step.name]) and is_fresh(step):
                del waiting[step.name]
        if waiting:
            refuse_overwriting(project, waiting.values())
            # doit's own reporters expect a single run.
            is_batched = executors.has_one_device_process and params["reporter"] is _Silent
            for batch in batches(project.plan, waiting, outcomes) if is_batched else [waiting]:
                if not executors.stopping.is_set():
                    Run(task_loader=Loader([task_of(step, batch) for step in batch.values()])).execute(params, [])
        executors.finish()
        for model in (model for model, names in unfinished.items() if not names):
            build.compactor.pack(model)
    finally:
        executors.close()
        end(project.paths, observer, outcomes)
    return outcomes


class _Silent(ZeroReporter):  # type: ignore[misc]
    """The observer reports, for it knows what doit cannot: whether a step was built or restored."""
