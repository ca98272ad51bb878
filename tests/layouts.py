"""Drives every layout, where the tests drive a choice of them: python -m tests.layouts [--realistic] [NAME...]"""

import argparse
import sys
import tempfile
from pathlib import Path

from modelkiln_runtime.run.host import write_clang_shim
from pipeline.cache_folder import default_folder
from tests.support.exporting import HALF_PRECISION
from tests.support.kiln import Kiln
from tests.support.layouts import LAYOUTS, entry_of, error_of, under


def sweep(folder, names, realistic, tinygrad):
    kiln, settings, passed = Kiln(folder, default_folder()), {}, True
    environment = {"DEV": "CPU", "CC": write_clang_shim(folder), "CACHEDB": str(folder / "cache.db"), "PARALLEL": "0"}
    if tinygrad:
        settings, environment = under(tinygrad.absolute(), kiln, environment)
    kiln.registry({name: entry_of(kiln, name, realistic) for name in names}, **settings)
    for name in names:
        try:
            kiln.run(f"export:{name}")
            error = error_of(kiln, name, environment)
            passed &= error <= (HALF_PRECISION if realistic or name.startswith("monitoring") else 0)
            print(f"{name}: off by {error:.2g} of the outputs' size", flush=True)
        except AssertionError as failure:
            passed = False
            print(f"{name}: {str(failure)[-1500:]}", flush=True)
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(LAYOUTS))
    parser.add_argument("--realistic", action="store_true", help="synthetic models in place of echo models")
    parser.add_argument("--tinygrad", type=Path, help="the folder that holds another tinygrad")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not sweep(Path(scratch), **vars(parser.parse_args())))
