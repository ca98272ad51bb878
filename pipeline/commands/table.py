"""Every command: its module, what it does, and an example. None may have a task's name."""

import argparse
import re
from typing import NamedTuple, NoReturn, Self

from modelkiln_runtime.errors import KilnError
from pipeline.text import suggest


class Command(NamedTuple):
    module: str
    purpose: str
    example: str


COMMANDS = {
    "run": Command("tasks.run:main", "bring tasks up to date; the default", "-n 4 --continue 'compile:*:warp_*'"),
    "list": Command("tasks.listing:main", "list the tasks", "list --all"),
    "status": Command("commands.explaining:status", "show what is fresh, stale or failed", "status --check"),
    "why": Command("commands.explaining:why", "say why steps are stale", "why release:demo"),
    "info": Command("commands.explaining:why", "doit's name for why", "info release:demo"),
    "dry-run": Command(
        "commands.explaining:dry_run", "say what a build would do, and for how long", "dry-run target=cuda"
    ),
    "graph": Command(
        "commands.explaining:graph", "draw the steps, coloured by state", "graph release:demo --format dot"
    ),
    "report": Command("commands.reviewing:report", "write a page on the target's releases", "report --markdown"),
    "diff": Command("commands.reviewing:diff", "compare two releases", "diff before/demo artifacts/cpu/release/demo"),
    "clean": Command(
        "commands.cleaning:clean", "remove outputs; the cache can restore them", "clean 'compile:*:warp_*'"
    ),
    "gc": Command("commands.cleaning:gc", "bring the cache within its size limit", "gc --max-gib 5"),
    "forget": Command("commands.cleaning:forget", "have steps really run again next time", "forget validate:demo"),
    "infer": Command("commands.reviewing:infer", "feed pictures through a release", "infer demo road.png"),
    "verify": Command(
        "commands.shipping:verify", "check releases, here or where they were copied", "verify /data/models/sc2"
    ),
    "doctor": Command(
        "commands.machine:doctor", "say which targets this machine can build, and what each lacks", "doctor"
    ),
    "split-file": Command(
        "commands.shipping:split_file", "cut any file into parts", "split-file big.pkl --scheme chunks"
    ),
    "join-file": Command("commands.shipping:join_file", "join a file's parts, and check them", "join-file big.pkl"),
    "add": Command("commands.registry:add", "pin a model's files and append its entry", "add mine --ref v0.11.1"),
    "catalog": Command(
        "commands.shipping:catalog", "write an index of the releases", "catalog --base-url https://example.org"
    ),
    "models": Command("commands.starpilot:models", "build one staged model, with StarPilot's flags", "models --sc2"),
    "worker": Command(
        "commands.machine:worker", "build for a dask scheduler", "worker tcp://127.0.0.1:8786 target=cpu,cuda"
    ),
    "bench": Command("commands.machine:bench", "run the benchmarks of a checkout", "bench vision warp --no-beam"),
    "init": Command("commands.registry:init", "start a registry in this folder", "init"),
    "schema": Command(
        "commands.registry:print_schema", "print a JSON Schema of models.yaml", "schema > models.schema.json"
    ),
    "tabcompletion": Command(
        "commands.help:tabcompletion", "print a shell's completion script", "tabcompletion -s zsh"
    ),
    "help": Command("commands.help:show_help", "show this, or a command's help", "help clean"),
}
# doit's commands for its own database, which is not used.
UNUSED = {
    "ignore": "to leave a model out, give it `on_demand: true` in models.yaml",
    "dumpdb": "each step's receipt is in artifacts/<target>/receipts",
    "reset-dep": "a step is fresh only if its receipt says so",
    "strace": "stages name all of their inputs",
}
# doit has commands of these names. See pipeline/tasks/overrides.py.
OVERRIDDEN = ("clean", "forget", "help", "info", "list", "tabcompletion", *UNUSED)


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str) -> None:
        command = COMMANDS[name]
        super().__init__(
            f"modelkiln {name}", description=command.purpose, epilog=f"example: modelkiln {command.example}"
        )

    def with_tasks(self, default: str = "every release") -> Self:
        self.add_argument("tasks", nargs="*", metavar="TASK", help=f"tasks, groups or patterns (default: {default})")
        return self

    def with_json(self) -> Self:
        self.add_argument("--json", action="store_true", help="print JSON")
        return self

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments:.*? (--[^\s=]+)", message):
            raise KilnError(f"there is no option {unknown[1]}: {suggest(unknown[1], self._option_string_actions)}")
        raise KilnError(f"{message}: see `{self.prog} --help`")
