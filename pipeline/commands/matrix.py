"""The command `matrix`, which tries tinygrad trees on small models and prints a table of the results."""

import tempfile
from pathlib import Path

import msgspec

from pipeline.commands.parser import JSON, CommandArgument, Options, UsageError, command, flag
from pipeline.display.as_json import print_json
from pipeline.matrix.checks import CHECKS, MatrixRow, Trial
from pipeline.registry.targets import BUILT_IN
from pipeline.target.target import Target
from pipeline.text import suggest


@command(
    CommandArgument("trees", nargs="+", type=Path, metavar="TINYGRAD", help="a folder that holds the tinygrad package"),
    flag("--speed", help="also time new weights for a full-size model against the stock recipe; takes minutes"),
    JSON,
    variables=("target",),
)
def matrix(options: Options) -> int:
    if (name := options.variables.target or "cpu") not in BUILT_IN:
        raise UsageError(f"it takes a built-in target, and there is none called {name}: {suggest(name, BUILT_IN)}")
    width, rows = max(len(str(each)) for each in ("tinygrad", *options.trees)), []
    if not options.json:
        print(_line("tinygrad", width, [*CHECKS, *["new weights"] * options.speed]), flush=True)
    for tree in options.trees:
        target = Target(name, msgspec.structs.replace(BUILT_IN[name], tinygrad=str(tree.absolute())))
        with tempfile.TemporaryDirectory(prefix="modelkiln-matrix-") as folder:
            rows.append(row := Trial(target, Path(folder)).row(options.speed))
        if not options.json:
            print(_line(str(tree), width, _cells(row)), *_reasons(row), sep="\n", flush=True)
    if options.json:
        print_json(target=name, trees=rows)
    return int(not all(row.works for row in rows))


def _line(first: str, width: int, cells: list[str]) -> str:
    return "  ".join([first.ljust(width), *(cell.ljust(max(map(len, CHECKS))) for cell in cells)]).rstrip()


def _cells(row: MatrixRow) -> list[str]:
    cells = ["-" if check not in row.problems else "no" if row.problems[check] else "yes" for check in CHECKS]
    if (stock := row.stock) and (ours := row.new_weights):
        ratios = stock.seconds / ours.seconds, stock.cpu_seconds / ours.cpu_seconds
        cells.append(f"{ratios[0]:.1f} times as fast as the stock recipe; {ratios[1]:.1f} in CPU time")
    return cells


def _reasons(row: MatrixRow) -> list[str]:
    return [f"  {check}: {problem}" for check, problem in row.problems.items() if problem]
