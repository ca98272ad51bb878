"""The commands that describe the others: help and tabcompletion."""

import argparse
import contextlib
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args, get_origin

import msgspec

from modelkiln_runtime.errors import KilnError
from pipeline import cli
from pipeline.commands.table import COMMANDS, Parser
from pipeline.plan.plan import make_plan
from pipeline.registry.load import load
from pipeline.target.target import Target
from pipeline.text import suggest
from pipeline.variables import Variables, take_variables

_USAGE = """\
usage: modelkiln [OPTION...] [NAME=VALUE...] [TASK...]    (or doit, beside a dodo.py)
       modelkiln COMMAND [--help]

With no task, it releases every model of ./models.yaml. Only stale steps run.
A task is <stage>:<model>:<unit>, any level of that, or a quoted pattern:
  modelkiln compile:demo:vision
  modelkiln target=cuda validate 'release:demo*'

  -n N              run N steps at once (default: one for each core)
  -c, --continue    go on with other models after a failure
  -a                run steps even if they are fresh or cached
  --dry-run         only say what would run
  target=NAME       build for another target
  all=true          also build the models that are on demand
  shard=2/5         build only this share of the models
  cluster=ADDRESS   compile and validate on the workers of a dask scheduler
  progress=KIND     auto, plain, or json: lines with a fraction from 0 to 1
                    or within progress_range=0.2:0.9

commands:"""


def show_help(arguments: Sequence[str]) -> int:
    name = next((argument for argument in arguments if not argument.startswith("-")), "run")
    if name not in COMMANDS:
        raise KilnError(f"there is no command {name}: {suggest(name, COMMANDS)}")
    if name not in ("run", "help"):
        return cli.main([name, "--help"])
    print(_USAGE)
    for name, command in COMMANDS.items():
        print(f"  {name:<15}{command.purpose}")
    return 0


# bash cuts words at ":" and "=", and wants only what follows the last of them.
_SCRIPTS = {
    "bash": """\
_modelkiln() {
  [[ $1 == *modelkiln || -f models.yaml ]] || return
  local line=${COMP_LINE:0:COMP_POINT}
  local word=${line##*[[:space:]]}
  mapfile -t COMPREPLY < <(modelkiln tabcompletion --line="$line" 2>/dev/null)
  COMPREPLY=("${COMPREPLY[@]#"${word%"$2"}"}")
  if [[ ${COMPREPLY[0]} == *= ]]; then compopt -o nospace; fi
}
complete -o default -F _modelkiln modelkiln doit""",
    "zsh": """\
_modelkiln() {
  local -a found
  [[ $words[1] == *modelkiln || -f models.yaml ]] &&
    found=(${(f)"$(modelkiln tabcompletion --line="${words[1,CURRENT]}" 2>/dev/null)"})
  (( $#found )) || { _files; return }
  compadd -S '' -- ${(M)found:#*=}
  compadd -- ${found:#*=}
}
compdef _modelkiln modelkiln doit""",
}


def tabcompletion(arguments: Sequence[str]) -> int:
    parser = Parser("tabcompletion")
    parser.add_argument("-s", "--shell", choices=_SCRIPTS, default="bash", help="(default: bash)")
    parser.add_argument("--line", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.line is None:
        print(_SCRIPTS[options.shell])
        return 0
    *earlier, word = re.split(r"\s+", options.line.lstrip())[1:] or [""]
    for candidate in _candidates(earlier, word):
        if candidate.startswith(word):
            print(candidate)
    return 0


def _candidates(earlier: list[str], word: str) -> list[str]:
    variables, others = take_variables(earlier)
    command = others[0] if others and others[0] in COMMANDS else "run"
    if word.startswith("-"):
        return list(dict.fromkeys(re.findall(r"--[a-z][\w-]*", _help_of(command))))
    if command == "help":
        return list(COMMANDS)
    if "=" in word:
        name = word.partition("=")[0]
        return [f"{name}={value}" for value in _values(name)]
    if "TASK" not in _help_of(command) and command != "list":
        return []  # the shell then offers files
    words = [*([] if others else COMMANDS), *(f"{name}=" for name in Variables.__struct_fields__)]
    with contextlib.suppress(KilnError):
        registry = load(Path.cwd())
        plan = make_plan(registry, Target.of(registry, variables.target))
        words += [name for name in (*plan.groups(), *plan.steps) if name.count(":") == word.count(":")]
    return words


def _values(variable: str) -> list[str]:
    if variable == "target":
        return list(load(Path.cwd()).targets)
    kind = next((field.type for field in msgspec.structs.fields(Variables) if field.name == variable), None)
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return ["true", "false"] if bool in (kind, *get_args(kind)) else []


def _help_of(command: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    return text.getvalue()
