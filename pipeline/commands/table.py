"""Every command: where it is, what it does, and an example. None may have a task's name."""

import importlib
from typing import Any, NamedTuple


class CommandRow(NamedTuple):
    place: str  # module:function, in this package
    purpose: str
    example: str

    def load(self) -> Any:
        """Imports the `Command`. Only the command that runs is imported, which keeps start-up short."""
        module, function = self.place.split(":")
        return getattr(importlib.import_module(f"pipeline.commands.{module}"), function)


COMMANDS = {
    "run": CommandRow("building:run", "bring tasks up to date; the default", "-n 4 --continue 'compile:*:warp_*'"),
    "list": CommandRow("building:list_tasks", "list the tasks", "list --all"),
    "status": CommandRow("explaining:status", "show what is fresh, stale or failed", "status --check"),
    "why": CommandRow("explaining:why", "say why steps are stale", "why release:demo"),
    "info": CommandRow("explaining:why", "doit's name for why", "info release:demo"),
    "dry-run": CommandRow("explaining:dry_run", "say what a build would do, and for how long", "dry-run target=cuda"),
    "graph": CommandRow("explaining:graph", "draw the steps, coloured by state", "graph release:demo --format dot"),
    "report": CommandRow("reviewing:report", "write a page on the target's releases", "report --markdown"),
    "diff": CommandRow(
        "reviewing:diff",
        "compare each release with the last, or any two",
        "diff before/demo artifacts/cpu/release/demo",
    ),
    "clean": CommandRow("cleaning:clean", "remove outputs; the cache can restore them", "clean 'compile:*:warp_*'"),
    "gc": CommandRow("cleaning:gc", "bring the cache within its size limit", "gc --max-gib 5"),
    "forget": CommandRow("cleaning:forget", "have steps really run again next time", "forget validate:demo"),
    "infer": CommandRow("infer:infer", "replay a drive through models, and compare them", "infer demo road.png"),
    "verify": CommandRow(
        "shipping:verify", "check releases, here or where they were copied", "verify /data/models/sc2"
    ),
    "install": CommandRow("install:install", "put one export on the target's device", "install mine --to /data/models"),
    "doctor": CommandRow("machine:doctor", "say which targets this machine can build, and what each lacks", "doctor"),
    "matrix": CommandRow(
        "matrix:matrix", "try a tinygrad: build small models with it, and run them", "matrix tinygrad_repo"
    ),
    "split-file": CommandRow("shipping:split_file", "cut any file into parts", "split-file big.pkl --scheme chunks"),
    "join-file": CommandRow("shipping:join_file", "join a file's parts, and check them", "join-file big.pkl"),
    "add": CommandRow("add:add", "pin a model, or a fork's catalog, and append the entries", "add mine --ref v0.11.1"),
    "catalog": CommandRow(
        "publish:catalog", "write an index of the releases", "catalog --base-url https://example.org"
    ),
    "publish": CommandRow(
        "publish:publish", "put releases where a downloader looks", "publish site --format starpilot"
    ),
    "convert": CommandRow(
        "convert:convert", "build one model, with no registry", "convert onnx --format openpilot --output-dir models"
    ),
    "models": CommandRow("starpilot:models", "build one staged model, with StarPilot's flags", "models --sc2"),
    "worker": CommandRow("machine:worker", "build for a dask scheduler", "worker tcp://127.0.0.1:8786 target=cpu,cuda"),
    "bench": CommandRow("machine:bench", "run the benchmarks of a checkout", "bench vision warp --no-beam"),
    "init": CommandRow("registry:init", "start a registry in this folder", "init"),
    "schema": CommandRow("registry:print_schema", "print a JSON Schema of models.yaml", "schema > models.schema.json"),
    "tabcompletion": CommandRow("help:tabcompletion", "print a shell's completion script", "tabcompletion -s zsh"),
    "help": CommandRow("help:show_help", "show this, or a command's help", "help clean"),
}
# These commands of doit's use its database, which holds only the user's own tasks. Each has advice for our steps.
FOR_USERS_TASKS = {
    "ignore": "to leave a model out, give it `on_demand: true` in models.yaml",
    "dumpdb": "each step's receipt is in artifacts/<target>/receipts",
    "reset-dep": "a step is fresh only if its receipt says so",
    "strace": "stages name all of their inputs",
}
DODO = "dodo.py"
