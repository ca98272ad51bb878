"""`infer` replays footage through releases."""

import math
import os
import re
import sys
import tempfile
from collections.abc import Sequence

from modelkiln_runtime.errors import KilnError
from pipeline import own_files
from pipeline.commands.parser import ALL_VARIABLES, CommandArgument, Options, command
from pipeline.commands.targets import ChosenTargets
from pipeline.target.calls import call
from pipeline.text import amount, suggest
from stages.protocol.messages import Note, Update
from stages.protocol.params import File, Uses
from stages.protocol.tools import Infer


@command(
    CommandArgument("model", metavar="MODEL"),
    CommandArgument("footage", metavar="FOOTAGE", help="a video, a segment's folder, a picture or a folder of them"),
    CommandArgument("--focal-length", type=float, metavar="PIXELS", help="of the camera that took them"),
    CommandArgument("--calibration", type=float, nargs=3, metavar=("ROLL", "PITCH", "YAW"), help="in radians"),
    CommandArgument(
        "--input", action="append", nargs="+", default=[], metavar=("NAME", "VALUE"), help="another input of the model"
    ),
    variables=ALL_VARIABLES,
)
def infer(options: Options) -> int:
    inputs = {name: _numbers(name, words) for name, *words in options.input}
    with ChosenTargets(options.variables) as targets:
        if (model := options.model) not in (known := targets.projects[0].registry.all_models):
            raise KilnError(f"there is no model {model}: {suggest(model, known)}")
        project = targets.only([f"release:{model}"])
        paths = project.paths
        if not os.path.exists(options.footage):
            raise KilnError(f"{options.footage} is not there: name a video, a picture or a folder")
        if not os.path.isdir(paths.release(model)):
            raise KilnError(f"{model} has no release yet: run {project.variables.command(f'release:{model}')}")
        results = paths.inferred(model)
        if os.path.commonpath([real := os.path.realpath(results), os.path.realpath(options.footage)]) == real:
            raise KilnError(f"{options.footage} would be replaced by the results: move it out of {results}")
        files = File(paths.release(model)), File(os.path.abspath(options.footage))
        with tempfile.TemporaryDirectory(prefix=".infer-", dir=paths.folder) as scratch:
            query = Infer(*files, options.focal_length, options.calibration, inputs, File(f"{scratch}/results"))
            call(project.servers, project.launch(Uses.DEVICE), query, math.inf, listen=_show)
            kept = own_files.to_keep(f"{scratch}/results", results, _earlier_results(results))
            own_files.swap_in(f"{scratch}/results", results, kept)
    print(f"outputs and pictures are in {os.path.relpath(results)}")
    return 0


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


def _show(update: Update) -> None:
    if isinstance(update, Note):
        print(update.text, file=sys.stderr)
    elif sys.stderr.isatty():
        print(amount(update), end="\r", file=sys.stderr)
