"""Sharing a comma device with openpilot: its drives, its disk, its cores and its battery."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from modelkiln_runtime.comma import power, state
from modelkiln_runtime.comma.guard import Guard
from modelkiln_runtime.comma.state import DeviceNeeded
from tests.support.disks import small_disk
from tests.support.fake_comma import AWAKE, ONLINE, PARKED, SLOW_GOVERNOR, VOLTAGE, FakeComma
from tests.support.kiln import ROOT
from tests.support.processes import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a comma device runs Linux")
MIB, GIB = 1 << 20, 1 << 30
WOKEN = AWAKE | {SLOW_GOVERNOR: "ondemand"}
HOLDS_THE_DEVICE = """
from modelkiln_runtime.comma.guard import Guard
with Guard().watching([], print, print):
    print("holding", flush=True)
    input()
"""


@pytest.fixture
def comma(tmp_path, monkeypatch):
    monkeypatch.setenv(state.ROOT_VARIABLE, str(tmp_path))
    return FakeComma(tmp_path).park()


@contextlib.contextmanager
def guarded(*folders):
    """Gives the guard's notes, and an event that is set when it stops the work."""
    notes, stopped = [], threading.Event()
    with contextlib.closing(Guard()) as guard, guard.watching(folders, stopped.set, notes.append):
        yield notes, stopped


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"IsOffroad": "0"}, "is driving"),
        ({"IsOffroad": "0", "IsOnroad": "0"}, "is driving"),
        ({"IsOffroad": "1", "IsOnroad": "1"}, "is driving"),
        ({"IsOnroad": "0"}, "cannot tell"),
        ({"IsOffroad": ""}, "cannot tell"),
        ({}, "cannot tell"),
    ],
)
def test_only_a_car_that_is_known_to_be_off_is_used(comma, params, words):
    (comma.root / "data/params/d/IsOffroad").unlink()
    comma.write({f"data/params/d/{name}": value for name, value in params.items()})
    with pytest.raises(DeviceNeeded, match=words), guarded():
        pass
    assert comma.is_as_parked()


def test_a_fork_on_other_hardware_is_found_by_its_params(tmp_path, monkeypatch):
    monkeypatch.setenv("PARAMS_ROOT", str(tmp_path / "data/params"))
    FakeComma(tmp_path).drive(True)
    with pytest.raises(DeviceNeeded, match="is driving"), guarded():
        pass


@pytest.mark.parametrize("earlier", [None, "0", "1"])
def test_the_settings_are_made_and_put_back(comma, earlier):
    if earlier:
        comma.power_down_param.write_text(earlier)
    with guarded() as (notes, _):
        assert (comma.cores(), comma.stays_on(), notes) == (WOKEN, True, [])
    assert comma.cores() == PARKED and not comma.power_down_param.is_symlink()
    assert state.read(comma.power_down_param) == (earlier or "")


def test_they_are_put_back_after_a_kill_by_the_last_build_to_end(comma):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDS_THE_DEVICE], cwd=ROOT, start_new_session=True, **pipes) as other:
        assert other.stdout.readline() == b"holding\n"
        with guarded():
            pass
        assert (comma.cores(), comma.stays_on()) == (WOKEN, True)
        os.killpg(other.pid, signal.SIGKILL)
    wait_until(comma.is_as_parked)


def test_a_power_cut_leaves_the_battery_protected(comma):
    comma.power_down_param.write_text("0")
    power.keep_on()
    assert comma.stays_on()
    shutil.rmtree(comma.root / "dev/shm")
    assert not comma.stays_on()
    with guarded():
        assert comma.stays_on()
    assert comma.power_down_param.read_text() == "0"


def test_a_setting_that_the_user_makes_meanwhile_stays(comma):
    power.keep_on()
    comma.write({"data/params/d/DisablePowerDown": "1"})
    power.allow_power_off()
    assert comma.stays_on()


def test_a_battery_that_runs_low_is_not_drained(comma):
    with guarded():
        comma.write({VOLTAGE: "11900"})
        wait_until(lambda: not comma.stays_on())
        with guarded() as (notes, _):
            assert "may power itself off" in "".join(notes) and not comma.stays_on()


def test_a_drive_stops_the_work_and_keeps_its_cores(comma):
    with pytest.raises(DeviceNeeded, match="is driving"), guarded() as (_, stopped):
        comma.drive(True)
        assert stopped.wait(30)
        raise InterruptedError
    assert comma.cores() == WOKEN and not comma.stays_on()


@pytest.mark.parametrize("sign", [AWAKE, {"sys/class/backlight/panel0-backlight/brightness": "300"}])
def test_cores_stay_on_once_the_ignition_or_the_screen_is(comma, sign):
    with guarded():
        comma.write(sign)
    assert {comma.cores()[name] for name in ONLINE} == {"1"}


def test_cores_come_back_if_the_ignition_is_switched_on_just_as_they_are_parked(comma, monkeypatch):
    power.wake_cores()
    monkeypatch.setattr(power.time, "sleep", lambda _: comma.write({SLOW_GOVERNOR: "performance"}))
    power.park_cores()
    assert comma.cores() == AWAKE


@pytest.mark.parametrize(("sudo", "cores"), [('[ "$1" = -n ] && shift && exec "$@"', WOKEN), ("exit 1", PARKED)])
def test_a_user_who_is_not_root_asks_sudo(comma, monkeypatch, sudo, cores):
    def refuse(*arguments, **options):
        raise PermissionError

    comma.write({"bin/sudo": f"#!/bin/sh\n{sudo}\n"})
    (comma.root / "bin/sudo").chmod(0o755)
    monkeypatch.setenv("PATH", f"{comma.root}/bin:{os.environ['PATH']}")
    monkeypatch.setattr(Path, "write_text", refuse)
    assert (power.wake_cores(), comma.cores()) == (cores == WOKEN, cores)


def test_a_time_counts_only_if_the_last_core_was_fast_throughout(comma):
    cores = os.sched_getaffinity(0)
    assert state.timed_as_in_a_drive(lambda: 1) == (1, False)
    comma.write(AWAKE)
    assert state.timed_as_in_a_drive(lambda: os.sched_getaffinity(0)) == ({max(cores)}, True)
    assert not state.timed_as_in_a_drive(lambda: comma.write(PARKED))[1]
    assert os.sched_getaffinity(0) == cores


@pytest.mark.parametrize(("size", "floor"), [(6 * GIB, 5 * GIB), (100 * GIB, 10 * GIB)])
def test_the_floor_is_the_higher_of_the_deleters_two(comma, size, floor):
    with small_disk(comma.root / "data/media", f"size={size}") as disk:
        (disk / "0/realdata").mkdir(parents=True)
        assert state.spare_bytes(disk / "not/made/yet") == size - floor - 256 * MIB
        assert state.spare_bytes(comma.root) is None


def test_work_that_writes_more_than_was_foreseen_is_stopped(comma):
    with small_disk(comma.root / "data/media", f"size={5 * GIB + 260 * MIB}") as disk:
        (disk / "0/realdata").mkdir(parents=True)
        with pytest.raises(DeviceNeeded, match="would delete recorded drives"), guarded(disk) as (_, stopped):
            (disk / "scratch").write_bytes(bytes(8 * MIB))
            assert stopped.wait(30)
            raise InterruptedError
