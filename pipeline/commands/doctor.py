"""`modelkiln doctor`"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from pipeline.commands.table import Parser
from pipeline.digests import Digests
from pipeline.plan.step import Uses
from pipeline.registry.load import NAME, load
from pipeline.registry.targets import BUILT_IN
from pipeline.target import cross
from pipeline.target.calls import call
from pipeline.target.environment import launch
from pipeline.target.fork_servers import ForkServers
from pipeline.target.target import Target
from pipeline.target.toolchain import Toolchains

_TIMEOUT_S = 120


def main(arguments: Sequence[str]) -> int:
    Parser("doctor").parse_args(arguments)
    known = load(Path.cwd()).targets if Path(NAME).exists() else BUILT_IN
    width = max(map(len, known))
    with contextlib.closing(ForkServers()) as servers:
        for name, entry in known.items():
            target = Target(name, entry, Path.cwd())
            print(f"{name:{width}}  native  {_verdict(servers, target.with_cross(False))}", flush=True)
            if cross.supports(target):
                print(f"{name:{width}}  cross   {_verdict(servers, target.with_cross(True))}", flush=True)
    return 0


def _verdict(servers: ForkServers, target: Target) -> str:
    """It finds the toolchain just as a build does, so the two cannot disagree."""

    def probe(params: dict[str, object]) -> dict[str, str]:
        return dict(call(servers, launch(target, own_python=False), "probe", _TIMEOUT_S, params=params))

    try:
        tools = Toolchains(target, Digests(os.devnull), probe)[Uses.DEVICE]
    except KilnError as error:
        return f"no   {error}"
    return f"yes  {tools['arch']}, with {tools['compiler']}"
