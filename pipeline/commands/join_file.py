"""`modelkiln join-file`"""

from collections.abc import Sequence
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import parts
from pipeline.commands.table import Parser


def main(arguments: Sequence[str]) -> int:
    parser = Parser("join-file")
    parser.add_argument("file", type=Path, help="the whole file's name, or any of its parts; they are kept")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: the whole file's name")
    parser.add_argument("--force", action="store_true", help="replace a file that is there")
    options = parser.parse_args(arguments)
    file = options.file
    if (whole := parts.whole_of(str(file))) and not parts.find(file):
        file = Path(whole)
    destination = options.output or file
    if parts.find(file) and destination.exists() and not options.force:
        raise KilnError(f"{destination} is there already: replace it with --force, or give another --output")
    parts.join(file, destination)
    print(f"wrote {destination}")
    return 0
