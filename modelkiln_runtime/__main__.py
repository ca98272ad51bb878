"""`python -m modelkiln_runtime verify FOLDER`, for a machine that has only numpy and tinygrad."""

import argparse
import gc
import sys
from pathlib import Path

from .verify import releases_in, verify


def main() -> int:
    parser = argparse.ArgumentParser("python -m modelkiln_runtime", description="Checks releases on this machine.")
    parser.add_argument("command", choices=["verify"])
    parser.add_argument("folder", type=Path, help="a release, or a folder of them")
    failed = False
    for folder in releases_in(parser.parse_args().folder):
        verdict = verify(folder)
        print(verdict.report(str(folder)), flush=True)
        failed |= bool(verdict.problems)
        gc.collect()  # a JIT is full of cycles, and the next release needs its memory
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
