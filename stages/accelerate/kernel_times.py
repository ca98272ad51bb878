"""Times each kernel of a loaded TinyJit, from the lines that tinygrad prints under DEBUG=2."""

import contextlib
import io
import re
import time

from tinygrad import Context

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run.unit import Unit
from stages.accelerate.counting import launches_of
from stages.accelerate.jit_calls import unbatched

_FEWEST_ROUNDS, _MOST_ROUNDS, _ENOUGH_S = 2, 6, 0.1
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LINE = re.compile(r"^\*\*\* \S+ +\d+ (.*?) +arg +\d+ .* tm +([\d.]+)(us|ms|s)", re.MULTILINE)
_MS_IN = {"us": 1e-3, "ms": 1, "s": 1e3}


def kernel_times(unit: Unit) -> list[float]:
    """The milliseconds of each launch, in order: the least of a few rounds, since noise only ever adds."""
    names = [launch.name for launch in launches_of(unit.jit)]
    rounds: list[list[float]] = []
    unit.wait()
    whole, unit.jit = unit.jit, unbatched(unit.jit)
    try:
        end = time.monotonic() + _ENOUGH_S
        while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.monotonic() < end):
            rounds.append(_one_round(unit, names))
    finally:
        unit.jit = whole
    return list(map(min, zip(*rounds, strict=True)))


def _one_round(unit: Unit, names: list[str]) -> list[float]:
    with contextlib.redirect_stdout(printed := io.StringIO()), Context(DEBUG=2, JIT=2):  # JIT=2 makes no batches
        unit.call()
        unit.wait()
    lines = [line for line in _LINE.findall(_COLOUR.sub("", printed.getvalue())) if line[0] in names]
    if [name for name, _, _ in lines] != names:
        raise KilnError("DEBUG=2 does not print a time for each kernel")
    return [float(number) * _MS_IN[suffix] for _, number, suffix in lines]


def look() -> None:
    """The probe times a small network's kernels."""
