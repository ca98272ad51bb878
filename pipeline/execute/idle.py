"""Remembers a run that found every step fresh, so that the same run need not plan and compare them all again.

It never decides that a step is fresh. It only shows that nothing has been touched since the receipts said so.
"""

import contextlib
import hashlib
import marshal
import os
import time
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import read_sealed, signature, write_sealed
from modelkiln_runtime.run import host
from pipeline.digests import is_settled
from pipeline.plan.footage import Footage
from pipeline.plan.step import Step
from pipeline.project import Project
from pipeline.registry import formats
from stages.protocol.code import PACKAGES, ROOT
from stages.protocol.params import Uses

_FORMAT = "idle run 1"
_COMMAND_BEGAN_NS = time.time_ns()


class IdleRun(msgspec.Struct, frozen=True):
    steps: list[str]
    on_demand: list[str]  # the models that it passed over
    notes: list[str]
    uses: list[str]  # the parts of the toolchain that those steps use
    paths: list[bytes]  # every file and folder that could make one of them stale
    digest: str  # a hash of those parts and of those paths' signatures, with all else that the plan is made from


def find(project: Project, tasks: Sequence[str]) -> IdleRun | None:
    """Returns the last idle run, if it was of these tasks and would go the same way now."""
    with contextlib.suppress(KilnError, msgspec.DecodeError):  # the build meets such an error again, and reports it
        run = msgspec.msgpack.decode(read_sealed(project.paths.idle_run, _FORMAT) or b"", type=IdleRun)
        if not _has_plugins(project) and run.digest == _digest(project, tasks, run.uses, map(_status, run.paths)):
            return run
    return None


def remember(project: Project, tasks: Sequence[str], steps: Sequence[Step], on_demand: list[str]) -> None:
    """Call it once all these steps were found fresh. It keeps nothing if a file may have changed since it was read."""
    with contextlib.suppress(KilnError, OSError):  # the record only saves time
        statuses = {os.fsencode(path): _status(path) for path in _watched(project, steps)}
        if steps and all(is_settled(each, _COMMAND_BEGAN_NS) for each in statuses.values() if each):
            uses = sorted({step.params.uses.name for step in steps})
            digest = _digest(project, tasks, uses, statuses.values())
            run = IdleRun([step.name for step in steps], on_demand, [*project.plan.notes], uses, [*statuses], digest)
            write_sealed(project.paths.idle_run, _FORMAT, msgspec.msgpack.encode(run))


def _has_plugins(project: Project) -> bool:
    """Only a plan can tell which files another package's format is made of."""
    return any(map(formats.plugin_of, {name for model in project.registry.models.values() for name in model.exports}))


def _digest(project: Project, tasks: Sequence[str], uses: list[str], statuses: Iterable[os.stat_result | None]) -> str:
    settings = sorted(each for each in os.environ.items() if each[0].startswith("MODELKILN_"))
    asked = [*tasks], project.variables, project.registry.settings, project.registry.models, project.target, settings
    footage = sorted({model.footage for model in project.registry.models.values() if model.footage})
    starts = [Footage.named(text, project.registry.root, project.target).start() for text in footage]
    found = ROOT, host.cpu_name(), starts, [project.toolchains[Uses[name]] for name in uses]
    signatures = [each and signature(each) for each in statuses]
    return hashlib.sha256(ascii((asked, found)).encode() + marshal.dumps(signatures, 2)).hexdigest()


def _status(path: str | bytes) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def _watched(project: Project, steps: Sequence[Step]) -> Iterator[str]:
    """A folder's own times tell when a file is added to it. The registry's holds the tuning file, for example."""
    paths, root = project.paths, str(project.registry.root)
    own = {
        model: (paths.build(model).folder, paths.release(model), paths.receipts_of(model))
        for model in {step.model for step in steps}
    }
    within = {model: tuple(f"{folder}/" for folder in folders) for model, folders in own.items()}
    others = {
        path
        for step in steps
        for path in (*project.inputs(step).values(), *step.outputs.values())
        if not f"{path}/".startswith(within[step.model])
    }
    yield from (root, *(entry.path for entry in os.scandir(root) if not entry.is_dir()))
    yield from map(os.path.dirname, others)  # the parts of a source file may be added beside it
    built = {folders[0] for folders in own.values()}  # an output's path may lead through a link in one of these
    for path in (*others, *(folder for folders in own.values() for folder in folders)):
        yield path
        for folder, folders, files in os.walk(path, followlinks=path in built):
            yield from (f"{folder}/{name}" for name in (*folders, *files))
    for package in (*PACKAGES, "pipeline"):
        for folder, _, files in os.walk(f"{ROOT}/{package}"):
            if code := [f"{folder}/{name}" for name in files if name.endswith(".py")]:
                yield from (folder, *code)
