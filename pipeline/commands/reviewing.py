"""The commands that show what is in a release: diff and report."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import write_durably
from modelkiln_runtime.format import manifest
from modelkiln_runtime.verify import releases_in
from pipeline.commands.parser import ALL_VARIABLES, JSON, CommandArgument, Options, UsageError, command, flag
from pipeline.commands.targets import ChosenTargets
from pipeline.display.as_json import print_json
from pipeline.display.terminal import columns, wrapped
from pipeline.display.timeline import read_timeline
from pipeline.project import Project
from pipeline.releases.diff import Comparison, Movement, Pair, UnitChange, compare
from pipeline.releases.publish.objections import staleness
from pipeline.releases.reader import ReleaseReader
from pipeline.releases.report import markdown, page
from pipeline.releases.report.inspection import inspect
from pipeline.releases.report.rows import gather
from pipeline.releases.speed import FrameChange
from pipeline.text import change, milliseconds, size
from pipeline.variables import Variables

Releases = dict[str, ReleaseReader]  # by model


@command(
    JSON,
    flag("--check", help="exit with 1 if an output moved by more than validation allows, or a frame is slower"),
    CommandArgument(
        "old", type=Path, nargs="?", metavar="OLD", help="a release, or a folder of them (default: the replaced)"
    ),
    CommandArgument("new", type=Path, nargs="?", metavar="NEW", help="the same (default: the target's releases)"),
    variables=("target",),
)
def diff(options: Options) -> int:
    if options.old and not options.new:
        raise UsageError("give both OLD and NEW, or neither")
    if options.old:
        old, new = _given(options.old, options.new)
        return _diff(options, old, new, [], print_json)
    with ChosenTargets(options.variables) as targets:
        sides = {project: _replaced(project) for project in targets.projects}
        if not any(old for old, _ in sides.values()):
            names = " or ".join(project.target.name for project in sides)
            raise KilnError(f"no release of the target {names} has replaced another: name two releases to compare")
        failed = []
        for project, _ in targets.each(headings=not options.json):
            stale = list(_stale(project, sides[project][1]))
            if _diff(options, *sides[project], stale, partial(targets.answer, project)):
                failed.append(project.target.name)
        if failed and targets.are_several and not options.json:  # the last target's verdict must not read as the whole
            print(f"\nthe check failed for {' and '.join(failed)}")
        return int(bool(failed))


def _diff(options: Options, old: Releases, new: Releases, stale: list[str], as_json: Callable[..., None]) -> int:
    models = {name: compare(old[name], new[name]) for name in old if name in new}
    removed, added = [name for name in old if name not in new], [name for name in new if name not in old]
    problems = [f"{name} {problem}" for name, each in models.items() for problem in (*each.problems, *each.slower)]
    problems += [f"{name} has no new release" for name in removed]
    problems += stale
    if options.json:
        as_json(models=models, removed=removed, added=added, problems=problems)
    else:
        for name, comparison in models.items():
            print(wrapped(f"{name}: {_verdict(comparison)}"), *_details(comparison), sep="\n")
        if removed:
            print(wrapped(f"only in {options.old}: {', '.join(removed)}"))
        if added:
            print(wrapped(f"{f'only in {options.new}' if options.new else 'replaced no release'}: {', '.join(added)}"))
        slower = [f"{name} {problem}" for name, each in models.items() for problem in each.slower]
        doubts = [f"{name} {doubt}" for name, each in models.items() for doubt in each.doubts]
        for problem in doubts if options.check else (*doubts, *slower, *stale):
            print(wrapped(f"note: {problem}"))
        if options.check:
            print(*(wrapped(f"failed: {problem}") for problem in problems), sep="\n", end="\n" * bool(problems))
            print(f"the check {'failed' if problems else 'passed: no output moved by more than validation allows'}")
    return int(options.check and bool(problems))


def _given(*sides: Path) -> list[Releases]:
    old, new = ({each.name: ReleaseReader.read(each) for each in releases_in(side)} for side in sides)
    single = [(side / manifest.NAME).exists() for side in sides]
    if single[0] != single[1]:
        raise KilnError("give two releases, or two folders of releases, and not one of each")
    if all(single):  # two single releases are compared whatever their folders are called
        (before,), (after,) = old.values(), new.values()
        return [{after.manifest.model: before}, {after.manifest.model: after}]
    return [old, new]


def _replaced(project: Project) -> tuple[Releases, Releases]:
    paths = project.paths
    released = [name for name in project.registry.models if os.path.isdir(paths.release(name))]
    replacing = [name for name in released if os.path.isdir(paths.replaced(name))]
    old = {name: ReleaseReader.read(Path(paths.replaced(name))) for name in replacing}
    return old, {name: ReleaseReader.read(Path(paths.release(name))) for name in released}


def _stale(chosen: Project, releases: Releases) -> Iterator[str]:
    """Yields a problem for each stale release, which would otherwise pass because its newest change is not built."""
    for cross in sorted({release.manifest.toolchain.cross for release in releases.values()}):
        with Project(chosen.registry, Variables(target=chosen.variables.target, cross=cross)) as project:
            for name, release in releases.items():
                if release.manifest.toolchain.cross == cross and (cause := staleness(project, release.manifest)):
                    yield f"{name} is stale, so its newest change is not compared ({cause}): build it first"


def _verdict(comparison: Comparison) -> str:
    differing = {name: unit for name, unit in comparison.units.items() if not unit.identical}
    if not comparison.units:
        return "the two have no unit in common"
    if not differing:
        return "outputs are bit-identical" + (
            ", in the units of both" if comparison.added or comparison.removed else ""
        )
    if moves := [(move, name) for name, unit in differing.items() for move in unit.slices.values() if move.moved]:
        move, name = max(moves, key=lambda each: (each[0].share or 0, each[0].relative or 0))
        return f"outputs moved, most in {name}: {move.worst}"
    return f"outputs differ in {', '.join(differing)}"


def _details(comparison: Comparison) -> Iterator[str]:
    for title in ("toolchain", "sources", "interface"):
        differing: dict[str, Pair] = getattr(comparison, title)
        yield f"  {title}:{'' if differing else ' same'}"
        yield from (wrapped(change(name, *pair), "    ") for name, pair in differing.items())
    yield f"  files:{'' if comparison.files else ' same'}"
    yield from columns([("  ", name, _file(*sizes)) for name, sizes in comparison.files.items()])
    rows = [("", name, _kernels(unit), _times(unit), _outputs(unit)) for name, unit in comparison.units.items()]
    rows += [("", name, "", "", "removed") for name in comparison.removed]
    rows += [("", name, "", "", "added") for name in comparison.added]
    yield from columns([("", "unit", "kernels", "step time", "outputs"), *rows])
    if comparison.frames:
        yield from columns([("", "frame", "95th percentile", "fastest", ""), *map(_frame_row, comparison.frames)])
    if all(comparison.hosts) and len(set(comparison.hosts)) > 1:
        yield wrapped(change("timed on", *comparison.hosts), "  ")
    for name, unit in comparison.units.items():
        if unit.not_compared and not unit.identical:
            yield f"  {name} was not compared by slice: {unit.not_compared}"
        elif moved := {part: move for part, move in unit.slices.items() if move.moved}:
            yield from columns([("", f"{name} slice", "moved", "most"), *map(_slice_row, moved.items())])


def _frame_row(change: FrameChange) -> tuple[str, ...]:
    def shown(figure: str) -> str:
        return _either(*(milliseconds(getattr(each, figure)) if each else "-" for each in change.times))

    return "", change.frame.name, shown("p95_ms"), shown("fastest_ms"), "slower, " * bool(change.slower) + change.basis


def _slice_row(item: tuple[str, Movement]) -> tuple[str, str, str, str]:
    name, move = item
    return "", f"  {name}", f"{move.moved} of {move.compared}", move.worst or ""


def _file(old: int | None, new: int | None) -> str:
    if old is None or new is None:
        return "added" if old is None else "removed"
    return f"changed, {_either(size(old), size(new))}"


def _kernels(unit: UnitChange) -> str:
    return _either(*("-" if count is None else str(count) for count in unit.kernels))


def _times(unit: UnitChange) -> str:
    return _either(*("-" if time is None else milliseconds(time) for time in unit.step_ms))


def _outputs(unit: UnitChange) -> str:
    return "identical" if unit.identical else "differ"


def _either(old: str, new: str) -> str:
    return old if old == new else f"{old} \u2192 {new}"


@command(
    JSON,
    flag("--markdown", help="print the table as Markdown, and write no page"),
    flag("--quick", help="run no unit: leave out layers and warp pictures"),
    variables=ALL_VARIABLES,
)
def report(options: Options) -> int:
    if options.markdown and options.json:
        raise UsageError("give --markdown or --json, not both")
    with ChosenTargets(options.variables) as targets:
        for project, _ in targets.each():
            _report(options, targets, project)
    return 0


def _report(options: Options, targets: ChosenTargets, project: Project) -> None:
    target, timeline = project.target.name, read_timeline(project.paths)
    models, releases = gather(project)
    if options.markdown:
        print(markdown.render(target, models), end="\n" * targets.are_several)
        return
    inspected = {} if options.quick else inspect(project, releases)
    if options.json:
        kernels = {model.name: {unit.name: unit.timed_kernels for unit in model.units} for model in models}
        layers = {model: {unit: each.layers for unit, each in units.items()} for model, units in inspected.items()}
        targets.answer(project, target=target, models=models, kernels=kernels, layers=layers, timeline=timeline)
        return
    texts = {"html": page.render(target, models, inspected, timeline), "md": markdown.render(target, models)}
    for suffix, text in texts.items():
        write_durably(path := project.paths.report(suffix), text.encode(errors="replace"))
        print(f"wrote {os.path.relpath(path)}")
