"""toolchains.lock: what it holds, when it changes, and what a clone can do with it."""

import json
import os
import shutil
from dataclasses import replace
from datetime import date, datetime

import msgspec
import pytest

from benchmarks.sshd import HOST
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import write_sealed
from pipeline.registry.schema import Ssh, TargetEntry
from pipeline.ssh.toolchain_lock import NAME, ToolchainLock
from pipeline.target.target import Target
from pipeline.target.toolchain import System
from tests.support.kiln import TINY, Kiln
from tests.support.ssh_device import needs_sshd

SYSTEM = System("arm64", (), None, {"python": "3.12", "numpy": "2.1.0"}, {"arch": "a630", "compiler": "QCOM 1"})
UPDATED = replace(SYSTEM, devices={"arch": "a630", "compiler": "QCOM 2"})
SSH = Ssh("me@car.example", python="/home/me/python")


def lock_of(folder, name="car", ssh=SSH, cache="cache"):
    return ToolchainLock(Target(name, TargetEntry(env={"DEV": "QCOM"}), folder), ssh, str(folder / cache))


def backdate(folder):
    path = folder / NAME
    path.write_text(path.read_text().replace(str(date.today()), "2020-02-03"))
    return path.read_bytes()


def test_the_file_changes_only_with_a_toolchain(tmp_path):
    lock_of(tmp_path).save(SYSTEM)
    lock_of(tmp_path, "egpu").save(SYSTEM)
    before = backdate(tmp_path)
    lock_of(tmp_path).save(SYSTEM)
    assert (tmp_path / NAME).read_bytes() == before
    assert lock_of(tmp_path).last_seen(SYSTEM) == date.today()
    assert lock_of(tmp_path, cache="of-a-clone").last_seen(SYSTEM) == date(2020, 2, 3)
    assert json.loads(before)["format_version"] == 1
    assert not any(private.encode() in before for private in (SSH.host, SSH.python, str(tmp_path)))

    lock_of(tmp_path).save(UPDATED)
    assert [lock_of(tmp_path, name, cache="of-a-clone").load() for name in ("car", "egpu")] == [UPDATED, SYSTEM]
    assert lock_of(tmp_path, "egpu").last_seen(SYSTEM) == date(2020, 2, 3)


def test_an_entry_does_not_stand_for_another_device(tmp_path):
    lock_of(tmp_path).save(SYSTEM)
    assert lock_of(tmp_path, ssh=Ssh("other.example", python=SSH.python)).load() is None


def test_what_an_earlier_release_remembered_moves_into_it(tmp_path):
    earlier = tmp_path / "artifacts/car/.device"
    write_sealed(earlier, repr(("device 1", SSH.host, SSH.python, "QCOM", "QCOM")), msgspec.json.encode(SYSTEM))
    os.utime(earlier, (then := datetime(2020, 2, 3, 12).timestamp(), then))
    assert lock_of(tmp_path).load() == SYSTEM
    assert not earlier.exists()
    assert lock_of(tmp_path).load() == SYSTEM and lock_of(tmp_path).last_seen(SYSTEM) == date(2020, 2, 3)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda text: f"<<<<<<< ours\n{text}=======\n{text}>>>>>>> theirs\n", "merge conflict"),
        (lambda text: text[:50], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"numpy"', '"x"'), "part of the toolchain of car is missing"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "update modelkiln"),
    ],
)
def test_a_spoilt_file_is_refused_and_kept(tmp_path, spoil, said):
    lock_of(tmp_path).save(SYSTEM)
    (tmp_path / NAME).write_text(spoilt := spoil((tmp_path / NAME).read_text()))
    for use in (lock_of(tmp_path).load, lambda: lock_of(tmp_path).save(UPDATED)):
        with pytest.raises(KilnError, match=f"{NAME} .*{said}"):
            use()
    assert (tmp_path / NAME).read_text() == spoilt


@pytest.mark.slow
@needs_sshd
def test_a_clone_restores_checks_and_publishes_and_only_a_connection_notices_an_update(lone_kiln, device, tmp_path):
    cache, publish = {"remote": str(tmp_path / "remote")}, ("publish", "site", "--format", "modelkiln")
    publish += ("--allow", "synthetic")
    device.install_clang("clang version 1")
    kiln = device.registry(lone_kiln, {"m": TINY}, cache=cache)
    kiln.run(MODELKILN_PUSH="true")
    recorded, plugged_in = backdate(kiln.folder), (device.root / "ssh_config").read_text()

    device.unplug()
    clone = device.registry(Kiln(tmp_path / "clone", tmp_path / "empty-cache"), {"m": TINY}, cache=cache)
    shutil.copy(kiln.folder / NAME, clone.folder)
    assert "validate:m:network" in clone.run("validate").restored
    clone.run()
    assert clone.released("m", "car") == kiln.released("m", "car")
    assert (
        "the check passed" in clone.run("diff", "--check", kiln.release("m", "car"), clone.release("m", "car")).output
    )
    assert f"last seen on 2020-02-03; cannot reach {HOST}" in clone.run(*publish).output

    (device.root / "ssh_config").write_text(plugged_in)
    assert "last seen" not in kiln.run(*publish).output and (kiln.folder / NAME).read_bytes() == recorded
    device.install_clang("clang version 2")
    refused = kiln.fail(*publish).output
    assert f"the toolchain of {HOST} has changed" in refused and "stale" in refused
    assert "clang version 2" in (kiln.folder / NAME).read_text()
    kiln.write(NAME, "<<<<<<< ours\n")
    assert "merge conflict" in kiln.fail("status").output
