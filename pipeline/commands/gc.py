"""`modelkiln gc`"""

import math
from collections.abc import Sequence
from pathlib import Path

from pipeline.cache import eviction
from pipeline.cache.local import default_folder
from pipeline.commands.table import Parser
from pipeline.registry import load, schema
from pipeline.text import counted, size


def _limit_here() -> float:
    """The cache is the user's, so it can be tidied from any folder."""
    here = Path.cwd()
    return (load.load(here).settings.cache if (here / load.NAME).is_file() else schema.Cache()).max_gib


def main(arguments: Sequence[str]) -> int:
    parser = Parser("gc")
    parser.add_argument("--max-gib", type=float, metavar="N", help="0 empties it (default: cache.max_gib)")
    parser.add_argument("-n", "--dry-run", action="store_true", help="only say what would be removed")
    options = parser.parse_args(arguments)
    limit = _limit_here() if options.max_gib is None else options.max_gib
    if not 0 <= limit < math.inf:
        parser.error("--max-gib takes a size of 0 or more")
    folder = default_folder()
    done = eviction.collect(folder, limit, options.dry_run)
    left = sum(done.kept.values())
    verb = "would remove" if options.dry_run else "removed"
    print(f"{verb} {counted(done.files, 'file')}, {size(done.freed)}")
    print(f"{folder} {'would hold' if options.dry_run else 'holds'} {size(left)}, and its limit is {limit:g} GiB")
    for name, held in done.kept.items():
        if held:
            print(f"  {name:<10} {size(held):>14}")
    if left > limit * 2**30:
        print("the rest is in use by a running build, or cannot be removed by this user")
    return 0
