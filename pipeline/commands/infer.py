"""`infer` replays footage through releases, and shows how they compare."""

import importlib.util
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import place
from pipeline import own_files
from pipeline.commands.parser import ALL_VARIABLES, JSON, CommandArgument, Options, UsageError, command, flag
from pipeline.commands.targets import ChosenTargets
from pipeline.display.as_json import print_json
from pipeline.display.terminal import columns, inert, wrapped
from pipeline.execute.footage import bring
from pipeline.plan.paths import Paths
from pipeline.registry.load import NAME, Registry, load
from pipeline.releases.replays import Entrant, Replays, as_folder_name, results_folders
from pipeline.text import amount, markdown_row, markdown_text, suggest
from stages.protocol.extras import install_hint
from stages.protocol.footage import Overrides
from stages.protocol.infer import KINDS, Findings, Show, Shown
from stages.protocol.messages import Note, Update
from stages.protocol.params import File


@command(
    CommandArgument("models", nargs="+", metavar="MODEL", help="a model, a release's folder or an export's manifest"),
    CommandArgument("footage", metavar="FOOTAGE", help="a segment, a route, a video or pictures; also TARGET:/path"),
    CommandArgument("--focal-length", type=float, metavar="PIXELS", help="of the camera that took them"),
    CommandArgument("--calibration", type=float, nargs=3, metavar=("ROLL", "PITCH", "YAW"), help="in radians"),
    CommandArgument(
        "--input", action="append", nargs="+", default=[], metavar=("NAME", "VALUE"), help="another input of the model"
    ),
    JSON,
    flag("--markdown", help="print the figures as Markdown"),
    variables=ALL_VARIABLES,
)
def infer(options: Options) -> int:
    if options.markdown and options.json:
        raise UsageError("give --markdown or --json, not both")
    if twice := next((word for word in options.models if options.models.count(word) > 1), None):
        raise UsageError(f"{twice} is named twice: to compare two builds of it, give the other's folder")
    if not all(map(math.isfinite, options.calibration or ())):
        raise UsageError("--calibration takes finite numbers: roll, pitch, yaw, in radians")
    inputs = {name: _numbers(name, words) for name, *words in options.input}
    overrides = Overrides(options.focal_length, options.calibration, inputs)
    are_all_paths = all(map(os.path.exists, options.models)) and not options.variables.target
    registry = None if are_all_paths and not os.path.exists(NAME) else load(Path.cwd())
    releases = {_legible(word): _release(word, registry, options) for word in options.models}
    footage = File(bring(options.footage, registry, options.variables))
    title = _legible(footage.path.name)
    with Replays(registry, options.variables, listen := _Listener()) as replays:
        entrants = [replays.entrant(word, *release) for word, release in releases.items()]
        targets = [target for _, target in releases.values() if target]
        targets += registry.target_names(options.variables.target) if registry else [entrants[0].manifest.target]
        paths = Paths(registry.root if registry else Path.cwd(), as_folder_name(targets[0]))
        folders, page = results_folders(entrants, paths), paths.comparison if len(entrants) > 1 else None
        _refuse_early(footage.location, folders, page)
        for entrant in entrants:
            for remark in entrant.remarks:
                listen(Note(f"{entrant.label} {remark}"))
        os.makedirs(paths.folder, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".infer-", dir=paths.folder) as scratch:
            new_page = File(f"{scratch}/page") if page else None
            replayed, notes = replays.run(entrants, footage, overrides, Path(scratch))
            shown = replays.here(Show(footage, title, overrides, replayed, notes, new_page))
            _swap_in({each.results.location: folder for each, folder in zip(replayed, folders, strict=True)})
            if page and new_page:
                place(new_page.location, page)
    if options.json:
        models = {each.label: _described(each, folder) for each, folder in zip(entrants, folders, strict=True)}
        print_json(footage=_legible(options.footage), open_loop=True, page=page, models=models, **asdict(shown))
    elif options.markdown:
        print(*_markdown(title, entrants, shown), sep="\n")
    else:
        print(*_lines(shown, folders, page), sep="\n")
    return 0


def _legible(path: str) -> str:
    """A file's name may hold bytes that are no UTF-8, and neither JSON nor a page can."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _release(word: str, registry: Registry | None, options: Options) -> tuple[Path, str | None]:
    """Returns the path of a release, and for a model of the registry its target. A model wins over a folder."""
    if not registry or (word not in registry.all_models and os.path.exists(word)):
        return Path(word), None
    if word not in registry.all_models:
        hint = "check the path" if "/" in word else suggest(word, registry.all_models)
        raise KilnError(f"there is no model {word}, and no release at that path: {hint}")
    with ChosenTargets(options.variables) as targets:
        project = targets.only([f"release:{word}"])
    if not os.path.isdir(folder := project.paths.release(word)):
        raise KilnError(f"{word} has no release yet: run {project.variables.command(f'release:{word}')}")
    return Path(folder), project.target.name


def _refuse_early(footage: str, folders: Sequence[str], page: str | None) -> None:
    """A replay takes minutes, so what would fail after it is found before."""
    for results in folders:
        if os.path.commonpath([real := os.path.realpath(results), os.path.realpath(footage)]) == real:
            raise KilnError(f"{footage} would be replaced by the results: move it out of {results}")
    if page and os.path.isdir(page):
        raise own_files.in_the_way(page, "the page")
    if page and not all(map(importlib.util.find_spec, ("av", "plotly"))):
        raise KilnError(f"comparing models needs PyAV and Plotly: {install_hint('footage')}")


def _swap_in(folders: dict[str, str]) -> None:
    """Puts each new folder in its place, once it is known that no file of the user's is in the way of any."""
    kept = {new: own_files.to_keep(new, folder, _earlier_results(folder)) for new, folder in folders.items()}
    for new, folder in folders.items():
        own_files.swap_in(new, folder, kept[new])


def _earlier_results(folder: str) -> set[str]:
    names = own_files.names_in(folder)
    pictures = (name.removesuffix(".seen.png") for name in names if name.endswith(".seen.png") and "/" not in name)
    own = {picture + suffix for picture in pictures for suffix in (".seen.png", ".above.png", ".json")}
    return own | {name for name in names if re.fullmatch(r"drive\.mp4|frame[0-9]{5,}\.json", name)}


def _numbers(name: str, words: Sequence[str]) -> list[float]:
    try:
        if numbers := [float(word) for word in words]:
            return numbers
    except ValueError:
        pass
    raise KilnError(f"--input {name} needs numbers after it, as in `--input traffic_convention 0 1`")


class _Listener:
    """Shows each note once, though every process that reads the footage makes it."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, update: Update) -> None:
        clear = "\x1b[K" * sys.stderr.isatty()
        if isinstance(update, Note):
            if update.text not in self._said:
                print(clear + inert(update.text), file=sys.stderr)
            self._said.add(update.text)
        elif clear:
            print(clear + amount(update), end="\r", file=sys.stderr)


def _described(entrant: Entrant, folder: str) -> dict[str, object]:
    manifest = entrant.manifest
    built = {"model": manifest.model, "tinygrad": manifest.toolchain.tinygrad, "synthetic": manifest.synthetic}
    return built | {"stale": entrant.stale, "results": folder}


def _table(findings: Findings) -> list[list[str]]:
    figures = findings.columns.items()
    rows = [
        [label, *(figure.text(row.figures.get(key)) for key, figure in figures), str(row.frames)]
        for label, row in findings.rows
    ]
    return [["Model", *(figure.title for _, figure in figures), "Frames"], *rows]


def _lines(shown: Shown, folders: Sequence[str], page: str | None) -> Iterator[str]:
    for findings in shown.kinds.values() if page else ():
        if findings.columns:
            yield from columns(list(zip(*_table(findings), strict=True)))  # a row for each figure fits a terminal
            yield wrapped(findings.caveat)
    yield inert(f"outputs and pictures are in {', '.join(map(os.path.relpath, folders))}")
    if page:
        yield inert(f"wrote {os.path.relpath(page)}")


def _markdown(title: str, entrants: Sequence[Entrant], shown: Shown) -> Iterator[str]:
    for kind, findings in shown.kinds.items():
        heading, *rows = _table(findings)
        yield from (f"### {KINDS[kind]}: {markdown_text(title)}", "", markdown_row(heading))
        yield from ("|---|" + "--:|" * (len(heading) - 1), *map(markdown_row, rows), "", findings.caveat, "")
        if findings.disagreements:
            yield markdown_row(["They differ most at", "In", *findings.models])
            yield "|---|---|" + "--:|" * len(findings.models)
            for each in findings.disagreements:
                yield markdown_row([each.clock, each.what, *map(each.text, findings.models)])
            yield ""
    remarks = [f"{entrant.label} {remark}" for entrant in entrants for remark in entrant.remarks]
    yield from (f"- {markdown_text(text)}" for text in (*remarks, *shown.notes))
