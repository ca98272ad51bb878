"""The commands `help` and `tabcompletion`, which describe the other commands from their declarations."""

import argparse
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from pipeline.commands.parser import (
    DIRECTORY,
    Command,
    CommandArgument,
    CommandParser,
    Options,
    command,
    enter_directory,
)
from pipeline.commands.table import COMMANDS, DODO
from pipeline.commands.users_tasks import find_dodo
from pipeline.plan.plan import make_plan, merged
from pipeline.registry.load import load
from pipeline.target.target import Target
from pipeline.text import suggest
from pipeline.variables import MEANINGS, assignment, choices, read_variables

_INTRODUCTION = """\
usage: modelkiln [OPTION...] [NAME=VALUE...] [TASK...]    (or doit, beside a dodo.py)
       modelkiln COMMAND [--help]
       modelkiln --version

With no task, it releases every model of ./models.yaml. Only stale steps run.
A task is <stage>:<model>:<unit>, any level of that, or a quoted pattern:
  modelkiln compile:demo:vision
  modelkiln target=cuda validate 'release:demo*'
"""
_COMMON = ("-n", "-c", "-a", "--dry-run", "-C")  # the overview shows only these options of `run`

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


@command(CommandArgument("name", nargs="?", metavar="COMMAND", help="or a task of your dodo.py"))
def show_help(options: Options) -> int:
    if options.name is None:
        _overview()
    elif options.name in COMMANDS:
        CommandParser(options.name).print_help()
    elif (dodo := find_dodo(DODO, ())) and options.name in dodo.tasks:
        dodo.print_help(options.name)
    else:
        raise KilnError(f"there is no command {options.name}: {suggest(options.name, COMMANDS)}")
    return 0


def _overview() -> None:
    common = [each for each in (*COMMANDS["run"].load().arguments, DIRECTORY) if each.names[0] in _COMMON]
    sections = {
        "options (`modelkiln help run` has them all)": {
            f"{', '.join(each.names)} {each.settings.get('metavar', '')}": each.settings["help"] for each in common
        },
        "variables": {f"{name}={value}": meaning for name, (value, meaning) in MEANINGS.items()},
        "commands": {name: row.purpose for name, row in COMMANDS.items()},
    }
    print(_INTRODUCTION, end="")
    for title, rows in sections.items():
        width = max(map(len, rows))
        print(f"\n{title}:", *(f"  {name:{width}}  {meaning}" for name, meaning in rows.items()), sep="\n")


@command(
    CommandArgument("-s", "--shell", choices=_SCRIPTS, default="bash", help="(default: bash)"),
    CommandArgument("--line", help=argparse.SUPPRESS),  # the shell's script passes what has been typed so far
)
def tabcompletion(options: Options) -> int:
    if options.line is None:
        print(_SCRIPTS[options.shell])
        return 0
    *earlier, word = re.split(r"\s+", options.line.lstrip())[1:] or [""]
    with contextlib.suppress(KilnError):  # a line that is wrong so far has no completion
        for candidate in _candidates(earlier, word):
            if candidate.startswith(word):
                print(candidate)
    return 0


def _candidates(earlier: list[str], word: str) -> Iterator[str]:
    """Yields the words that could come next. If there are none, the shell offers file names."""
    if earlier[-1:] == ["-C"]:
        return
    earlier = enter_directory([os.path.expanduser(each) for each in earlier])
    others = [each for each in earlier if not assignment(each)]
    name = others[0] if others and others[0] in COMMANDS else "run"
    typed: Command = COMMANDS[name].load()
    if earlier and (awaited := typed.awaiting(earlier[-1])):
        yield from awaited.settings.get("choices", ())
    elif word.startswith("-"):
        yield from typed.flags
    elif name == "help":
        yield from COMMANDS
    elif (variable := word.partition("=")[0]) != word:
        values = load(Path.cwd()).targets if variable == "target" else choices(variable)
        yield from (f"{variable}={value}" for value in values)
    elif typed.takes_tasks:
        yield from () if others else COMMANDS
        yield from (f"{variable}=" for variable in typed.variables)
        yield from (task for task in _task_names(earlier) if task.count(":") == word.count(":"))


def _task_names(words: list[str]) -> Iterator[str]:
    if dodo := find_dodo(DODO, words):
        words = dodo.without_its_variables(words)
        yield from (name for name in dodo.tasks if not name.startswith("_"))
    registry = load(Path.cwd())
    variables = read_variables(words)
    names = registry.target_names(variables.target)
    plan = merged([make_plan(registry.for_target(name), Target.of(registry, name), variables) for name in names])
    yield from (*plan.groups(), *plan.steps)
