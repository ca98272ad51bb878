"""What an inspection leaves for the report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kernel:
    name: str
    launches: int
    ms: float  # of all its launches


@dataclass(frozen=True)
class Picture:
    width: int
    height: int
    pixels: str  # base64 of Y, U and V for each pixel


@dataclass(frozen=True)
class View:
    name: str
    frame: Picture
    corners: tuple[tuple[float, float], ...]  # in that picture, of what the matrix selects
    warped: Picture


@dataclass(frozen=True)
class Findings:
    kernels: tuple[Kernel, ...]  # the slowest first
    untimed: str | None  # why there are none
    views: tuple[View, ...]
