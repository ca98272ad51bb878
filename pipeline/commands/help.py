"""`modelkiln help`"""

from collections.abc import Sequence

from modelkiln_runtime.errors import KilnError
from pipeline import cli
from pipeline.commands.table import COMMANDS
from pipeline.text import suggest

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


def main(arguments: Sequence[str]) -> int:
    name = next((argument for argument in arguments if not argument.startswith("-")), "run")
    if name not in COMMANDS:
        raise KilnError(f"there is no command {name}: {suggest(name, COMMANDS)}")
    if name not in ("run", "help"):
        return cli.main([name, "--help"])
    print(_USAGE)
    for name, command in COMMANDS.items():
        print(f"  {name:<15}{command.purpose}")
    return 0
