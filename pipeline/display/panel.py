"""The rows that are redrawn at the foot of the terminal."""

from collections.abc import Callable, Sequence
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Column, Table
from rich.text import Text


class Panel:
    def __init__(
        self, stream: TextIO, rows: Callable[[], Sequence[Sequence[str]]], overall: Callable[[], tuple[float, str]]
    ) -> None:
        self._rows, self._overall, self._spinner = rows, overall, Spinner("dots", style="cyan")
        self._console = Console(file=stream, highlight=False)
        self._live = Live(console=self._console, get_renderable=self._draw, transient=True, refresh_per_second=5)
        self._live.start(refresh=True)

    def write_above(self, line: str) -> None:
        self._console.print(Text.from_ansi(line), soft_wrap=True)

    def close(self) -> None:
        self._live.stop()

    def _draw(self) -> Group:
        name = Column(ratio=1, no_wrap=True)
        numbers = (Column(justify="right", no_wrap=True, min_width=6) for _ in range(2))
        steps = Table.grid(Column(), name, *numbers, padding=(0, 1), expand=True)
        steps.width = min(self._console.width, 80)
        for row in self._rows()[: max(1, self._console.height - 3)]:
            steps.add_row(self._spinner, *map(Text, row))
        fraction, text = self._overall()
        foot = Table.grid(padding=(0, 1))
        foot.add_row(ProgressBar(1, fraction, width=30, complete_style="green"), Text(text, no_wrap=True))
        return Group(steps, foot)
