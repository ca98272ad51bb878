"""Reads whether a comma device's car is on, how fast its cores are, and how much of its disk we may use."""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from ..errors import KilnError
from ..files import StrPath

T = TypeVar("T")
ROOT_VARIABLE = "MODELKILN_DEVICE_ROOT"  # names a folder that stands in for `/`, as in the tests
CPUS = "sys/devices/system/cpu"
# openpilot writes these, in this order, when it stops saving power.
FULL_SPEED = {
    **{f"{CPUS}/cpu{core}/online": "1" for core in range(4, 8)},
    f"{CPUS}/cpufreq/policy4/scaling_governor": "performance",
}
THIS_MACHINE = "this machine"  # what messages call a device that is not reached by ssh
SLOW_CORES = "the device's fast cores were off or slowed"
WRITTEN_PER_INPUT_BYTE = 3  # a step may write its weights to scratch, to its outputs and to a cache

_RECORDINGS = "data/media/0/realdata"
_DELETES_BELOW_BYTES, _DELETES_BELOW_SHARE = 5 << 30, 0.1  # openpilot's deleter acts on either
_MARGIN_BYTES = 256 << 20  # more than a step can write between two of the guard's checks


class DeviceNeeded(KilnError):
    """openpilot needs the device or its disk, so no step may run there."""


def path(name: str) -> Path:
    return Path(os.environ.get(ROOT_VARIABLE, "/"), name)


def param(name: str) -> Path:
    """Returns the file of one of openpilot's params. PARAMS_ROOT is openpilot's own variable."""
    return Path(os.environ.get("PARAMS_ROOT") or path("data/params"), "d", name)


def read(file: Path) -> str:
    """Returns an empty string for a file that cannot be read."""
    try:
        return file.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def is_comma_device() -> bool:
    return os.path.exists(path("AGNOS")) or os.path.exists(path("TICI"))


def has_openpilot() -> bool:
    """A fork may also run on other hardware, where only its params show it."""
    return is_comma_device() or "PARAMS_ROOT" in os.environ or os.path.lexists(path("data/params"))


def why_not_parked(machine: str) -> str | None:
    """Every manager writes IsOffroad, and older ones write IsOnroad too. One sign of a drive is enough."""
    offroad = read(file := param("IsOffroad"))
    if offroad == "0" or read(param("IsOnroad")) == "1":
        return f"openpilot is driving on {machine}, and needs its GPU: run again when the car is off"
    # A manager removes the param as it starts, which may be because the car has just been started.
    if offroad != "1" and (os.path.lexists(file) or (is_comma_device() and os.path.lexists(file.parent.parent))):
        return (
            f"cannot tell whether openpilot is driving on {machine}, since {file} does not hold 1: "
            "run again when openpilot has started and the car is off"
        )
    return None


def check_parked(machine: str) -> None:
    if reason := why_not_parked(machine):
        raise DeviceNeeded(reason)


def spare_bytes(folder: StrPath) -> int | None:
    """Returns how much may be written to `folder` before openpilot deletes recordings, which can be less than nothing.

    It returns None if no recordings are kept on that disk.
    """
    if not os.path.exists(recordings := path(_RECORDINGS)):
        return None
    existing = next(filter(os.path.exists, (whole := Path(folder).absolute(), *whole.parents)))
    if existing.stat().st_dev != recordings.stat().st_dev:
        return None
    disk = os.statvfs(recordings)
    floor = max(_DELETES_BELOW_BYTES, int(disk.f_blocks * disk.f_frsize * _DELETES_BELOW_SHARE))
    return disk.f_bavail * disk.f_frsize - floor - _MARGIN_BYTES


def no_room(machine: str, lacking_bytes: int) -> DeviceNeeded:
    return DeviceNeeded(
        f"the disk of {machine} is so full that openpilot would delete recorded drives to make room: "
        f"free at least {(lacking_bytes >> 20) + 1} MiB there, for instance by moving drives from {path(_RECORDINGS)}"
    )


def check_room(folders: Iterable[StrPath], coming_bytes: Callable[[], int], machine: str = THIS_MACHINE) -> None:
    """`coming_bytes` is called only where one of the folders shares its disk with recordings."""
    for folder in folders:
        if (spare := spare_bytes(folder)) is not None and (lacking := coming_bytes() - spare) > 0:
            raise no_room(machine, lacking)


def fast_cores() -> set[int]:
    """Returns none unless they all run as they do during a drive."""
    if any(read(path(name)) != value for name, value in FULL_SPEED.items()):
        return set()
    return set(map(int, read(path(f"{CPUS}/cpufreq/policy4/affected_cpus")).split()))


def move_to(cores: set[int]) -> bool:
    """Moves this thread, and all that it starts from now on. Returns whether that worked."""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cores)
        return True
    return False


def timed_as_in_a_drive(measure: Callable[[], T]) -> tuple[T, bool]:
    """Returns the measured time, and whether it may be held against a limit.

    A comma device measures on its last core, where modeld runs. That core must be at full speed before and after.
    """
    if not is_comma_device():
        return measure(), True
    before, cores = os.sched_getaffinity(0), fast_cores()
    is_there = bool(cores) and move_to({max(cores)})
    try:
        return measure(), is_there and fast_cores() == cores and os.sched_getaffinity(0) == {max(cores)}
    finally:
        move_to(before)
