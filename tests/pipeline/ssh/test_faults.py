"""What goes wrong with a device: each fault gets one sentence, loses no finished step, and leaves nothing running."""

import contextlib
import os
import shlex
import shutil
import signal
import sys
import threading

import numpy as np
import pytest
from onnx import helper

from benchmarks.sshd import HOST, new_key
from tests.support.disks import small_disk
from tests.support.kiln import TINY, Kiln
from tests.support.processes import wait_until
from tests.support.ssh_device import bare_python, needs_sshd

pytestmark = [pytest.mark.slow, needs_sshd]
MIB = 1 << 20


def the_sentence(result):
    (line,) = result.output.strip().splitlines()
    return line


def test_an_unreachable_device(lone_kiln, device):
    device.unplug()
    kiln = device.registry(lone_kiln, {"m": TINY})
    assert f"cannot reach {HOST} (ssh: connect to host 127.0.0.1" in the_sentence(kiln.fail())
    assert kiln.run("fetch").ran
    assert f"cannot reach {HOST}" in kiln.run("doctor", "target=car").output


def test_a_refused_key(lone_kiln, device):
    new_key(device.root / "user_key")
    assert f"{HOST} refused your key" in the_sentence(device.registry(lone_kiln, {"m": TINY}).fail())


@pytest.mark.parametrize("state", ["is not known", "has changed"])
def test_a_host_key_is_checked_and_never_accepted(lone_kiln, new_device, state):
    known = new_device.root / "known_hosts"
    known.write_text(before := f"{HOST} {new_key(new_device.root / 'other')}" if state == "has changed" else "")
    assert f"the host key of {HOST} {state}" in the_sentence(new_device.registry(lone_kiln, {"m": TINY}).fail())
    assert known.read_text() == before
    assert not new_device.folder.exists()


def test_a_python_without_numpy(lone_kiln, device, tmp_path):
    device.ssh["python"] = bare_python(tmp_path / "empty")
    assert f"on {HOST} has no NumPy" in the_sentence(device.registry(lone_kiln, {"m": TINY}).fail())


def test_a_python_that_is_too_old(lone_kiln, device, tmp_path):
    device.ssh["python"] = python = bare_python(tmp_path / "old")
    (packages,) = (tmp_path / "old").glob("lib/*/site-packages")
    (packages / "old.pth").write_text("import sys; sys.version_info = (3, 8, 10)\n")
    assert f"{python} on {HOST} is older than 3.11" in the_sentence(device.registry(lone_kiln, {"m": TINY}).fail())


def test_no_shell_reads_the_registrys_paths(lone_kiln, device, tmp_path):
    odd = f"{tmp_path}/a b'\"$(touch {tmp_path}/ran);`touch {tmp_path}/ran` *"
    device.ssh["python"] = odd
    assert f"{HOST} has no Python at {odd}" in the_sentence(device.registry(lone_kiln, {"m": TINY}).fail())
    os.makedirs(os.path.dirname(odd))
    os.symlink(device.root / "python", odd)
    (device.root / "python").write_text(f'#!/bin/sh\necho "Welcome!"\nexec {sys.executable} "$@"\n')
    (device.root / "python").chmod(0o755)
    device.ssh["folder"] = f"{odd}.data"
    device.drive(True)  # so that it goes no further than making its folder
    assert "is driving" in the_sentence(device.registry(lone_kiln, {"m": TINY}).fail())
    assert os.path.isdir(f"{odd}.data")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("host", ["-oProxyCommand=true", "me@-v", "car; true", "$(true)", "a b", "car\n"])
def test_a_host_that_could_be_an_option_or_a_command_is_refused(kiln, device, host):
    for ssh in (host, device.ssh | {"host": host}):
        assert "must be a destination for ssh" in device.registry(kiln, {"m": TINY}, {"ssh": ssh}).fail().output
    assert not device.connections


def test_a_folder_that_holds_other_files_is_left_alone(lone_kiln, new_device):
    (new_device.folder / "cache").mkdir(parents=True)
    assert "holds other files" in the_sentence(new_device.registry(lone_kiln, {"m": TINY}).fail())
    assert os.listdir(new_device.folder) == ["cache"]


def test_no_room_within_the_limit(lone_kiln, new_device):
    new_device.ssh["max_gib"] = 0.001
    assert "raise the `max_gib`" in the_sentence(new_device.registry(lone_kiln, {"m": TINY}).fail())


@pytest.mark.parametrize(("options", "cause"), [("size=8m", "there is no room in"), ("ro", "Read-only file system")])
def test_a_disk_that_is_too_small_or_read_only(lone_kiln, new_device, options, cause):
    with small_disk(new_device.folder.parent, options):
        assert cause in the_sentence(new_device.registry(lone_kiln, {"m": TINY}).fail())


def test_a_driving_car_is_left_alone(lone_kiln, new_device):
    new_device.drive(True)
    assert f"openpilot is driving on {HOST}" in the_sentence(new_device.registry(lone_kiln, {"m": TINY}).fail())
    assert os.listdir(new_device.folder) == [".modelkiln"]


# It stands between modelkiln and ssh, and starts the car once the first file is arriving.
STARTS_THE_CAR = """
import glob, os, select, subprocess, sys
files, param, *command = sys.argv[1:]
ssh = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
try:
    while ssh.poll() is None:
        if not select.select([0], [], [], 0.1)[0]:
            continue
        if not (data := os.read(0, 4096)):
            break
        if not os.path.exists(f"{param}.started") and glob.glob(f"{files}/*.partial"):
            with open(f"{param}.started", "w"), open(param, "w") as file:
                file.write("0")
        ssh.stdin.write(data)
    ssh.stdin.close()
except BrokenPipeError:
    pass
sys.exit(ssh.wait())
"""


def test_a_drive_that_begins_ends_an_upload(kiln, new_device):
    new_device.registry(kiln, {"m": TINY})
    files = new_device.folder / "files"
    relay = [sys.executable, "-c", STARTS_THE_CAR, str(files), str(new_device.root / "data/params/d/IsOffroad")]
    kiln.env["MODELKILN_SSH"] = f"{shlex.join(relay)} {kiln.env['MODELKILN_SSH']}"
    assert f"openpilot is driving on {HOST}" in the_sentence(kiln.fail())
    assert 0 < len(os.listdir(files)) < 10


def seen(kiln, device, models=("m",)):
    """A project whose device is known, has our code, and has compiled no model."""
    entries = {name: {"onnx": {"synthetic": "network", "seed": seed}} for seed, name in enumerate(models)}
    device.registry(kiln, entries).run(
        *([] if (device.folder / "packages").exists() else ["--always-execute"]), "probe"
    )
    return kiln


def test_a_drive_that_begins_ends_the_compile(lone_kiln, device):
    kiln = seen(lone_kiln, device, ("m", "n"))
    with device.holding() as until_held, kiln.start("--continue") as build:
        until_held()
        device.drive(True)
        output = build.communicate()[0]
        assert not device.processes()
    assert build.returncode == 1
    assert {line.split()[1] for line in output.splitlines() if line.startswith("failed") and ":" in line} in (
        {"compile:m:network"},
        {"compile:n:network"},
    )
    assert "openpilot is driving" in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_build_that_is_ended_leaves_nothing_running(lone_kiln, device, number):
    kiln = seen(lone_kiln, device)
    with device.holding() as until_held, kiln.start() as build:
        until_held()
        build.send_signal(number)
        assert "Traceback" not in build.communicate()[0]
        wait_until(lambda: not device.processes(), 10)
    assert "fetch:m:network" not in kiln.run().ran


def until_it_says(build, words):
    (timer := threading.Timer(120, build.kill)).start()
    assert any(words in line for line in build.stdout)
    timer.cancel()


def reboot(device):
    """Nothing there gets to tidy up."""
    for process in device.processes():
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)


def test_a_build_outlasts_a_reboot_that_damages_files(lone_kiln, device):
    kiln = seen(lone_kiln, device)
    config = (device.root / "ssh_config").read_text()
    with kiln.start() as build:
        with device.holding() as until_held:
            until_held()
            device.unplug()
            reboot(device)
            for path in [*sorted((device.folder / "files").iterdir())[::3], *device.folder.glob("packages/**/nn/*.py")]:
                path.write_bytes(bytes(path.stat().st_size))
        until_it_says(build, f"the link to {HOST} dropped")
        (device.root / "ssh_config").write_text(config)
        output = build.communicate()[0]
    assert build.returncode == 0, output
    assert kiln.run("verify").status == 0


def impatient(kiln):
    """Waits for seconds where the product waits for minutes."""
    script = "import sys; from pipeline import cli; from pipeline.ssh import device; device.RECONNECT_S = 1"
    kiln.command = [sys.executable, "-P", "-c", f"{script}; sys.exit(cli.main(sys.argv[1:]))"]
    return kiln


def test_a_device_that_stays_away_costs_only_the_running_step(lone_kiln, device):
    kiln = impatient(seen(lone_kiln, device))
    kiln.run("compile")
    config = (device.root / "ssh_config").read_text()
    device.registry(kiln, {"m": {"onnx": {"synthetic": "network", "seed": 0}}, "n": heavy(kiln, 100)})
    with device.holding() as until_held, kiln.start("compile") as build:
        until_held()
        device.unplug()
        reboot(device)
        assert f"cannot reach {HOST}" in build.communicate()[0]
    (device.root / "ssh_config").write_text(config)
    assert kiln.run("compile").ran == {"compile:n:network"}


def heavy(kiln, seed=0):
    """A model of one layer, with 16 MiB of weights."""
    weights = np.random.default_rng(seed).normal(0, 0.02, (2048, 2048)).astype(np.float32)
    x, y = (helper.make_tensor_value_info(name, 1, (1, 2048)) for name in "xy")
    tensor = helper.make_tensor("w", 1, weights.shape, weights.tobytes(), raw=True)
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "heavy", [x], [y], [tensor])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (kiln.folder / f"heavy{seed}.onnx").write_bytes(model.SerializeToString())
    return {"onnx": {"network": f"heavy{seed}.onnx"}}


# The weights then come back whole, as they do where the device lays them out anew.
NAMES_NO_KNOWN_FILE = "from pipeline.ssh import transfer; transfer.is_large = lambda path: False"


@pytest.mark.parametrize(
    ("way", "setup", "back_mib"),
    [("sent_bytes", "", 0), ("received_bytes", NAMES_NO_KNOWN_FILE, 16)],
    ids=["up", "down"],
)
def test_a_dropped_link_resumes_in_the_middle_of_a_file(lone_kiln, device, way, setup, back_mib):
    kiln = device.registry(seen(lone_kiln, device), {"m": heavy(lone_kiln, len(way))})
    device.drop_link_after(**{way: 10 * MIB})
    script = f"{setup}\nfrom pipeline.cli import main\nassert main(['compile']) == 0"
    assert f"the link to {HOST} dropped" in kiln.python(script)
    first, second = device.traffic()
    assert 16 * MIB < first[0] + second[0] < 20 * MIB
    assert back_mib * MIB < first[1] + second[1] < (back_mib + 4) * MIB
    log = kiln.log("compile:m:network", "car").read_text().splitlines()
    assert sum(line.startswith(("relinked", "lowered")) for line in log) == 1  # it ran once
    kiln.run("validate")


def test_the_next_models_weights_travel_while_the_device_compiles(lone_kiln, device):
    kiln = device.registry(seen(lone_kiln, device), {f"m{seed}": heavy(lone_kiln, seed) for seed in (21, 22)})
    before = device.size()
    with kiln.start("compile") as build:
        with device.holding() as until_held:
            until_held()
            wait_until(lambda: device.size() > before + 32 * MIB)
        assert build.wait() == 0


def test_the_folder_stays_within_its_limit(lone_kiln, new_device):
    kiln = seen(lone_kiln, new_device)
    limit = new_device.size() + 60 * MIB
    new_device.ssh["max_gib"] = limit / 2**30
    new_device.registry(kiln, {f"m{seed}": heavy(kiln, seed) for seed in range(3)}).run("compile")
    assert limit - 32 * MIB < new_device.size() <= limit  # 96 MiB have passed through it


def test_a_disk_that_fills_during_a_build(lone_kiln, new_device):
    with small_disk(new_device.folder.parent, "size=300m") as disk:
        kiln = seen(lone_kiln, new_device)
        with kiln.start() as build:
            with new_device.holding() as until_held, contextlib.suppress(OSError):
                until_held()
                (disk / "ballast").write_bytes(bytes(300 * MIB))
            assert f"there is no room in {new_device.folder} on {HOST}" in build.communicate()[0]
        assert not new_device.processes()
        (disk / "ballast").unlink()
        assert "fetch:m:network" not in kiln.run().ran


def test_two_laptops_take_turns(lone_kiln, device, tmp_path):
    other = Kiln(tmp_path / "other", shutil.copytree(lone_kiln.cache, tmp_path / "other-cache"))
    first, second = seen(lone_kiln, device), seen(other, device)
    with first.start() as build:
        with device.holding() as until_held:
            until_held()
            waiting = second.start()
            until_it_says(waiting, f"another build is using {HOST}")
        outputs = build.communicate()[0] + waiting.communicate()[0]
    assert (build.returncode, waiting.returncode) == (0, 0), outputs
    assert first.released("m", "car") == second.released("m", "car")


def test_this_machine_works_on_while_the_device_compiles(lone_kiln, device):
    kiln = seen(lone_kiln, device, ("a", "b", "c"))
    with kiln.start("-n", 1, "compile") as build:
        with device.holding() as until_held:
            until_held()
            wait_until(lambda: all((kiln.build(name, "car") / "records/family.wiring.json").exists() for name in "abc"))
        assert build.wait() == 0
