"""Keeps a parked comma device fast and switched on, for as long as its standard input stays open.

It is a process of its own, so that it puts the settings back even when the build is killed. Its records lie in memory,
so a power cut undoes everything too. Several may run at once, and the last to end puts the settings back.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

from ..files import if_free, locked, remove, replacing, write_atomically
from . import state

# DisablePowerDown also turns off openpilot's protection of the car's battery at 11.8 V, so we give up before that.
LOWEST_MILLIVOLTS = 12_000
_RECORDS = "dev/shm/modelkiln"
_AWAKE = "awake-was-"  # the start of a file's name; the rest is the param's earlier value, in hex
_CHECK_S = 1.0
_WAKING_S = 1.0  # openpilot needs less than this between switching the cores on and changing their governor


def is_kept_on() -> bool:
    return state.read(state.param("DisablePowerDown")) == "1"


def _record(name: str) -> Path:
    return state.path(_RECORDS) / name


def _write(name: str, value: str) -> bool:
    """Writes to a file of the kernel's, through sudo if that needs no password. Returns whether it worked."""
    file = state.path(name)
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        try:
            file.write_text(value, encoding="utf-8")
        except PermissionError:
            command = ["sudo", "-n", "tee", str(file)]
            subprocess.run(command, input=value.encode(), capture_output=True, timeout=10, check=False)
    return state.read(file) == value


def _openpilot_saves_power() -> bool:
    """It does while the ignition and the screen are off. We never change the slow cores' governor, which shows it."""
    return (
        state.read(state.path(f"{state.CPUS}/cpufreq/policy0/scaling_governor")) == "ondemand"
        and state.read(state.path("sys/class/backlight/panel0-backlight/brightness")) in ("0", "")
        and not state.why_not_parked("")
    )


def _earlier_settings() -> dict[str, str]:
    settings: dict[str, str] = json.loads(state.read(_record("cores")) or "{}")
    return settings


def wake_cores() -> bool:
    """Returns False if this user may not."""
    if not _openpilot_saves_power():
        return True
    for name, value in state.FULL_SPEED.items():
        if (earlier := state.read(state.path(name))) != value:
            write_atomically(_record("cores"), json.dumps({name: earlier} | _earlier_settings()).encode())
            if not _write(name, value):
                return False
    return True


def park_cores() -> None:
    """openpilot sets the cores only when its own state changes. Once it wants them, they must stay on for the drive."""
    if (earlier := _earlier_settings()) and _openpilot_saves_power():
        for name in reversed(state.FULL_SPEED):
            if earlier.get(name) and _openpilot_saves_power():
                _write(name, earlier[name])
        time.sleep(_WAKING_S)
        if not _openpilot_saves_power():
            for name, value in state.FULL_SPEED.items():
                _write(name, value)
    remove(str(_record("cores")))


def _battery_is_good() -> bool:
    millivolts = state.read(state.path("sys/class/hwmon/hwmon1/in1_input"))
    return millivolts.isdecimal() and int(millivolts) >= LOWEST_MILLIVOLTS


def keep_on() -> None:
    """The param outlasts a reboot, so it is made a link to a file in memory, which does not."""
    if is_kept_on():
        return
    allow_power_off()  # a link may be left from before a reboot
    param = state.param("DisablePowerDown")
    write_atomically(target := _record(_AWAKE + state.read(param).encode().hex()), b"1")
    with replacing(param) as temporary:
        os.symlink(target, temporary)


def allow_power_off() -> None:
    """A value that the user has set meanwhile has replaced our link, and stays."""
    param = state.param("DisablePowerDown")
    if param.is_symlink() and (target := param.readlink()).parent == _record(""):
        remove(str(target))
        if earlier := bytes.fromhex(target.name.removeprefix(_AWAKE)):
            write_atomically(param, earlier)
        else:
            param.unlink()


def _hold() -> None:
    may_wake, may_keep_on = True, state.param("").is_dir()
    while not state.why_not_parked(""):
        with locked(_record("changing")):
            may_wake = may_wake and wake_cores()
            with contextlib.suppress(OSError):
                if may_keep_on := may_keep_on and _battery_is_good():
                    keep_on()
                else:
                    allow_power_off()
        with open(os.devnull, "wb") as nowhere:  # the end of our output tells the guard that the settings are made
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if select.select([sys.stdin], [], [], _CHECK_S)[0]:
            return


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with locked(_record("users"), shared=True):
            _hold()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        put_back()


def put_back() -> None:
    """Does nothing while another build needs the settings."""
    with contextlib.suppress(OSError), if_free(str(_record("users"))):
        try:
            allow_power_off()
        finally:
            park_cores()


if __name__ == "__main__":
    main()
