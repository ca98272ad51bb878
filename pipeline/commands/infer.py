"""`modelkiln infer`"""

import math
import os
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import place
from pipeline.commands.table import Parser
from pipeline.plan.step import Uses
from pipeline.project import Project
from pipeline.text import suggest
from pipeline.variables import take_variables


def main(arguments: Sequence[str]) -> int:
    pictures = [argument for argument in arguments if "=" in argument and os.path.exists(argument)]
    variables, arguments = take_variables([os.path.abspath(word) if word in pictures else word for word in arguments])
    options = _parser().parse_args(arguments)
    params = {"focal_length": options.focal_length, "calibration": options.calibration}
    params["inputs"] = {name: _numbers(name, words) for name, *words in options.input}
    with Project.here(variables) as project:
        model, paths = options.model, project.paths
        if model not in project.registry.models:
            raise KilnError(f"there is no model {model}: {suggest(model, project.registry.models)}")
        if not os.path.exists(options.pictures):
            raise KilnError(f"{options.pictures} is not there: name a picture, or a folder of them")
        if not os.path.isdir(paths.release(model)):
            raise KilnError(f"{model} has no release yet: run `modelkiln target={paths.target} release:{model}`")
        results = paths.inferred(model)
        if os.path.commonpath([real := os.path.realpath(results), os.path.realpath(options.pictures)]) == real:
            raise KilnError(f"{options.pictures} would be replaced by the results: move it out of {results}")
        inputs = {"release": paths.release(model), "pictures": os.path.abspath(options.pictures)}
        with tempfile.TemporaryDirectory(prefix=".infer-", dir=paths.folder) as scratch:
            request = {"stage": "tools.infer.feed", "inputs": inputs, "digests": {}, "params": params, "toolchain": {}}
            request |= {"outputs": {"results": f"{scratch}/results"}, "scratch": scratch, "cache": scratch}
            project.servers.run(project.launch(Uses.DEVICE), request, f"{scratch}/log", math.inf, _show)
            place(f"{scratch}/results", results)
    print(f"outputs and pictures are in {os.path.relpath(results)}")
    return 0


def _parser() -> Parser:
    parser = Parser("infer")
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("pictures", metavar="PICTURES", help="a picture, or a folder of consecutive frames")
    parser.add_argument("--focal-length", type=float, metavar="PIXELS", help="of the camera that took them")
    angles = ("ROLL", "PITCH", "YAW")
    parser.add_argument("--calibration", type=float, nargs=3, default=[0, 0, 0], metavar=angles, help="in radians")
    parser.add_argument(
        "--input", action="append", nargs="+", default=[], metavar=("NAME", "VALUE"), help="another input of the model"
    )
    return parser


def _numbers(name: str, words: Sequence[str]) -> list[float]:
    try:
        if numbers := [float(word) for word in words]:
            return numbers
    except ValueError:
        pass
    raise KilnError(f"--input {name} needs numbers after it, as in `--input traffic_convention 0 1`")


def _show(event: dict[str, Any]) -> None:
    if "note" in event:
        print(event["note"], file=sys.stderr)
    elif sys.stderr.isatty():
        print("{} of {} {}".format(*event["progress"]), end="\r", file=sys.stderr)
