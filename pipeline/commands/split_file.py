"""`modelkiln split-file`"""

from collections.abc import Sequence
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import parts
from pipeline.commands.table import Parser


def main(arguments: Sequence[str]) -> int:
    parser = Parser("split-file")
    parser.add_argument("file", type=Path, help="it is kept")
    parser.add_argument("--scheme", choices=parts.DEFAULT_PART_MIB, default="parts", help="default: parts")
    parser.add_argument("--part-mib", type=int, metavar="1..99", help="default: 95 for parts, 45 for chunks")
    parser.add_argument("--output-dir", type=Path, metavar="FOLDER", help="default: beside the file")
    options = parser.parse_args(arguments)
    split(options.file, options.output_dir or options.file.parent, options.scheme, options.part_mib)
    return 0


def split(file: Path, folder: Path, scheme: str, part_mib: int | None) -> None:
    if not file.is_file():
        raise KilnError(f"cannot split {file}: it does not exist, or is not a file")
    for part in parts.split(file, folder, file.name, scheme, part_size_mib(scheme, part_mib) << 20):
        print(f"wrote {part}")
    print(f"wrote {folder / parts.index_name(file.name, scheme)}")


def part_size_mib(scheme: str, asked: int | None) -> int:
    if asked is not None and not 1 <= asked <= 99:
        raise KilnError(f"a part holds from 1 to 99 MiB, not {asked}")
    return asked or parts.DEFAULT_PART_MIB[scheme]
