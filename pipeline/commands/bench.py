"""`modelkiln bench`"""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from pipeline.state.code import ROOT


def main(arguments: Sequence[str]) -> int:
    if not Path(ROOT, "benchmarks/command.py").is_file():
        raise KilnError("the benchmarks are not part of the installed package: run `doit bench` in a checkout")
    sys.path.insert(0, ROOT)
    return int(importlib.import_module("benchmarks.command").main(arguments))
