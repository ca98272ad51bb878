"""The command line."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from pipeline.commands.table import Parser
from pipeline.registry import schema
from pipeline.registry.checking import require
from pipeline.registry.staging import MONITORING_NAMES
from pipeline.variables import take_variables

MONITORING = "dmonitoring"  # the id that all of its names stand for
_OF_BUILDS = ("input_format", "version", "force", "target", "tinygrad")
# What the user may ask for, and the flags that make no sense with it.
_REFUSED_WITH = {
    "--dm": ("input_format", "version"),
    "--list": (*_OF_BUILDS, "chunk_size_mib"),
    "--split-artifact": ("input_format", "version", "target", "tinygrad"),
}
_VARIABLES = ("progress=", "progress_range=")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """`model` is then the one id, however it was given, and `variables` holds the `name=value` words."""
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    options.input_format = None if options.input_format == "auto" else options.input_format
    options.variables, _ = take_variables([word for word in rest if word.startswith(_VARIABLES)])
    rest = [word for word in rest if not word.startswith(_VARIABLES)]
    if unknown := [word for word in rest if not re.fullmatch(r"--[^=-][^=]*", word)]:
        parser.error(f"unrecognized argument {unknown[0]}")
    ids = [*options.model, *(word[2:] for word in rest), *[MONITORING] * options.dm]
    ids = [MONITORING if name.lower() in MONITORING_NAMES else require(name, schema.Name, "an id") for name in ids]
    asked = dict.fromkeys("--dm" if name == MONITORING else f"the model {name}" for name in ids)
    asked |= dict.fromkeys(["--list"] * options.list + ["--split-artifact"] * bool(options.split_artifact))
    if len(asked) != 1:
        parser.error(f"{' and '.join(asked)} contradict each other" if asked else "name a model, or ask for --list")
    (action,) = asked
    for flag in _REFUSED_WITH.get(action, ()):
        if getattr(options, flag) not in (None, False):
            parser.error(f"{action} and --{flag.replace('_', '-')} contradict each other")
    options.model = ids[0] if ids else None
    return options


def _parser() -> Parser:
    parser = Parser("models")
    parser.allow_abbrev = False  # --in or --v may be a model
    add = parser.add_argument
    add("--model", action="append", default=[], metavar="ID", help="the model to build; or write --ID")
    add("--dm", action="store_true", help="build driver monitoring")
    for flag, default in (("input", "/data/openpilot/uncompiledmodels"), ("output", "/data/openpilot/compiledmodels")):
        add(f"--{flag}-dir", type=Path, default=Path(default), metavar="FOLDER", help="default: %(default)s")
    add("--input-format", choices=["auto", "supercombo", "split"], help="auto takes a supercombo if there is one")
    add("--version", help="the behaviour version (default: the one that the device has on record for the id)")
    add("--list", action="store_true", help="list the staged models")
    add("--force", action="store_true", help="run every step, even those that are cached")
    add("--split-artifact", type=Path, metavar="FILE", help="only cut this file into parts, in the output folder")
    add("--chunk-size-mib", type=int, metavar="1..99", help="the size of a part (default: 95)")
    add("--target", help="a built-in target (default: qcom)")
    add("--tinygrad", type=Path, metavar="FOLDER", help="default: ./tinygrad_repo if it exists, else the installed one")
    return parser
