"""`doit bench [NAME...]`"""

import importlib
import itertools
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.bench import Bench, NothingToMeasure
from benchmarks.table import BENCHMARKS
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run import host
from pipeline.cache_folder import default_folder
from pipeline.commands.parser import Options
from pipeline.text import suggest


def run(options: Options) -> int:
    variables = options.variables
    for name in set(options.names) - set(BENCHMARKS):
        raise KilnError(f"there is no benchmark {name}: {suggest(name, BENCHMARKS)}")
    (lasting := default_folder() / "benchmarks").mkdir(parents=True, exist_ok=True)
    targets = variables.target or "cpu"
    print(f"target {targets}, on {os.cpu_count()} cores of {host.cpu_name()}")
    for target, name in itertools.product(targets.split(","), options.names or BENCHMARKS):
        module, function, purpose = BENCHMARKS[name]
        print(f"\n{name}: {purpose}", flush=True)
        with tempfile.TemporaryDirectory(prefix="modelkiln-bench-") as folder:
            bench = Bench(Path(folder), lasting, target, variables.minutes, not options.no_beam, options.quick)
            bench = replace(bench, seeds=options.seeds, only=options.only)
            try:
                getattr(importlib.import_module(f"benchmarks.{module}"), function)(bench)
            except NothingToMeasure as reason:
                print(f"skipped: {reason}")
    return 0
