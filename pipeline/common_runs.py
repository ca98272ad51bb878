"""Finds the runs of bytes that a large file has in common with others. It needs only the standard library.

A model's weights are in its prepared graph, in each compiled unit and in each export, at other offsets in each.
"""

import contextlib
import mmap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_KEY_BYTES = 32  # a block of a base is known by so many of its first bytes
_LEAST_BLOCK, _MOST_BLOCKS = 512, 1 << 17
_LEAST_RUN = 128
_PROBES = 16
_PIECE = 1 << 20


class Run(NamedTuple):
    start: int  # in the file
    base: int  # the number of the base that has the same bytes
    offset: int  # in that base
    length: int


class Bases(contextlib.ExitStack):
    """An index of the blocks of some files, none of which is empty."""

    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__()
        self._bytes = [self.enter_context(_mapped(path)) for path in paths]
        self._block = max(_LEAST_BLOCK, sum(map(len, self._bytes)) // _MOST_BLOCKS)
        self._places = {
            base[offset : offset + _KEY_BYTES]: offset * len(paths) + number  # a pair would take longer to make
            for number, base in enumerate(self._bytes)
            for offset in reversed(range(0, len(base), self._block))
        }

    def runs_of(self, path: str) -> list[Run]:
        """Returns the file's runs in order, or none unless they make up most of it."""
        with _mapped(path) as whole:
            probes = (self._run_near(whole, len(whole) * at // _PROBES, _PIECE) for at in range(_PROBES))
            runs = list(self._runs(whole)) if sum(map(bool, probes)) > _PROBES // 2 else []
            return runs if 2 * sum(run.length for run in runs) >= len(whole) else []

    def _runs(self, whole: mmap.mmap) -> Iterator[Run]:
        at = end = 0
        while at < len(whole):
            if not (run := self._run_near(whole, at, len(whole))):
                at += 8 * self._block  # the search is slow, and a run that is entered late is followed back
                continue
            start, base, offset, length = run
            back = _alike(whole, start, self._bytes[base], offset, min(start - end, offset), backwards=True)
            yield Run(start - back, base, offset - back, back + length)
            at = end = start + length

    def _run_near(self, whole: mmap.mmap, at: int, longest: int) -> Run | None:
        """Any run that covers a block's length from `at` holds the beginning of one of a base's blocks."""
        for start in range(at, min(at + self._block, len(whole))):
            if (place := self._places.get(whole[start : start + _KEY_BYTES])) is not None:
                offset, base = divmod(place, len(self._bytes))
                most = min(longest, len(whole) - start, len(self._bytes[base]) - offset)
                if (length := _alike(whole, start, self._bytes[base], offset, most)) >= _LEAST_RUN:
                    return Run(start, base, offset, length)
        return None


def _alike(one: mmap.mmap, at: int, other: mmap.mmap, offset: int, most: int, backwards: bool = False) -> int:
    """Counts the equal bytes after these two places, or before them. The stride grows until it meets a difference."""
    count, stride = 0, _LEAST_RUN
    while stride := min(stride, most - count):
        low = -count - stride if backwards else count
        if one[at + low : at + low + stride] == other[offset + low : offset + low + stride]:
            count, stride = count + stride, min(2 * stride, _PIECE)
        else:
            most, stride = count + stride - 1, stride // 2
    return count


def _mapped(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
