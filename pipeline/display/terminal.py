"""Colour and width, by hand: importing rich would take a good part of a run with nothing to do."""

import os
import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import TextIO

_GREEN, _YELLOW, _RED, _CYAN, _DIM = "32", "33", "1;31", "36", "2"
_COLOURS = {
    **dict.fromkeys(("built", "fresh"), _GREEN),
    **dict.fromkeys(("stale", "run", "warning"), _YELLOW),
    **dict.fromkeys(("restored", "restore", "waiting"), _CYAN),
    **dict.fromkeys(("on demand", "maybe", "running", "note"), _DIM),
    "failed": _RED,
}
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def width(stream: TextIO | None = None) -> int:
    """A pipe gets lines of any length."""
    return shutil.get_terminal_size().columns if (stream or sys.stdout).isatty() else sys.maxsize


def paint(text: str, state: str, stream: TextIO | None = None) -> str:
    if state in _COLOURS and not os.environ.get("NO_COLOR") and is_terminal(stream or sys.stdout):
        return f"\x1b[{_COLOURS[state]}m{text}\x1b[0m"
    return text


def inert(text: str) -> str:
    """A model's own words, such as its slices' names, must not drive the terminal."""
    return _CONTROLS.sub("?", text)


def wrapped(text: str, indent: str = "", stream: TextIO | None = None) -> str:
    """Paths and task names stay whole, so that they can be copied."""
    wrapper = textwrap.TextWrapper(width(stream), indent, indent + "  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, inert(text).splitlines()))


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [inert("  ".join(map(str.ljust, row, widths)).rstrip()) for row in rows]
