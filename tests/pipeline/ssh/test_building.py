"""Builds on a device behind a real OpenSSH server."""

import contextlib
import json
import re
import threading
import time
from dataclasses import replace

import pytest

from benchmarks.sshd import HOST
from modelkiln_runtime.run import host
from pipeline.execute.job import Job, scratch_folder
from pipeline.execute.ssh import SshExecutor
from pipeline.project import Project
from pipeline.registry.load import load
from pipeline.target.environment import BASELINES
from pipeline.variables import Variables
from stages.protocol import tuning_file
from stages.protocol.failures import StageFailed
from tests.stages.test_tuning import artifact, one_layer
from tests.support.devices import needs_opencl
from tests.support.exporting import consume, echo_entry
from tests.support.kiln import TINY, Kiln
from tests.support.layouts import entry_of, error_of
from tests.support.processes import wait_until
from tests.support.rebuilding import is_relinked
from tests.support.ssh_device import assert_same_release, bare_python, needs_sshd

pytestmark = [pytest.mark.slow, needs_sshd]


def seeded(seed):
    return {"onnx": {"synthetic": "network", "seed": seed}}


def test_a_week_with_a_device(lone_kiln, device, tmp_path):
    kiln = device.registry(lone_kiln, {"m": seeded(1)})
    with device.listening():
        kiln.run()
        assert device.connections == 1
        assert not device.processes()
        assert not [*device.home.iterdir(), *(device.root / "tmp").iterdir()]
        kiln.run("target=cpu")
        assert_same_release(kiln, "m")

        device.registry(kiln, {"m": seeded(1), "new": seeded(2)})
        packages = device.package_files()
        code = {file for file in device.files() if file[0] in packages}
        kiln.run()
        assert is_relinked(kiln, "new", target="car")
        assert code and code < device.files()

    device.drop_link_after()
    assert "compile:m:network" in kiln.run("-a", "validate:m").built
    ((sent, _),) = device.traffic()
    assert sent < 150_000  # the agent and the requests: tinygrad alone is a hundred times that

    kiln.run()
    device.unplug()
    assert not kiln.run().ran
    assert "fresh" in kiln.run("status").output
    assert HOST not in kiln.run("why", "release:m").output
    elsewhere = Kiln(tmp_path / "checkout", kiln.cache)  # it has no toolchains.lock, but this machine saw the device
    assert "compile:m:network" in device.registry(elsewhere, {"m": seeded(1)}).run().restored
    assert elsewhere.released("m", "car") == kiln.released("m", "car")


def test_an_updated_device_makes_everything_that_it_built_stale(lone_kiln, device):
    kiln = device.registry(lone_kiln, {"m": seeded(1)})
    device.install_clang("clang version 1")
    kiln.run("compile")
    device.install_clang("clang version 2")
    result = kiln.run()  # the compile is fresh for all that it knows, until validation connects
    assert f"the toolchain of {HOST} has changed (clang is clang version 2, not clang version 1)" in result.output
    assert "compile:m:network" in result.built
    assert kiln.manifest("m", "car")["toolchain"]["compiler"] == "clang version 2"

    device.install_clang("clang version 3")
    assert not kiln.run().ran
    assert "clang version 3" in kiln.run("doctor", "target=car").output
    assert "clang version 3" in kiln.run("why", "compile:m:network").output


def test_a_cross_build_gets_its_pass_on_the_device_and_keeps_it(kiln, device):
    def has_passed():
        return bool(json.loads((kiln.release("m", "car") / "measurements.json").read_text()).get("on_device"))

    cross = {"cross": True, "arch": f"{host.machine()},{BASELINES[host.machine()]}"}
    device.registry(kiln, {"m": seeded(1)}, cross).run()
    assert not device.connections and not has_passed()
    assert "parity and selftests" in kiln.run("verify").output
    assert device.connections == 1 and has_passed()
    assert not kiln.run().ran

    device.registry(kiln, {"m": seeded(2)}, cross).run()
    assert not has_passed()
    device.registry(kiln, {"m": seeded(1) | {"behavior_version": "v2"}}, cross).run()
    assert has_passed()

    pickle = kiln.release("m", "car") / "network_tinygrad.pkl"
    pickle.write_bytes(pickle.read_bytes()[::-1])
    assert str(pickle) in kiln.fail("verify").output  # the path here, not that of the device's copy
    device.unplug()
    assert kiln.fail("verify").output.count(f"cannot reach {HOST}") == 1


def test_a_failure_on_the_device_comes_back_with_its_log(kiln, device):
    device.registry(kiln, {"m": TINY | {"limits": {"kernels": 1}}, "n": seeded(3)})
    result = kiln.fail("--continue")
    assert result.failed == {"validate:m:network"} and "release:n" in result.ran
    assert "Traceback" in kiln.log("validate:m:network", "car").read_text()
    assert device.connections == 1


def test_a_report_inspects_units_on_the_device_or_says_why_not(lone_kiln, device):
    kiln, config = device.registry(lone_kiln, {"m": TINY, "n": TINY}), (device.root / "ssh_config").read_text()
    kiln.run()
    device.unplug()
    kiln.run("report")
    assert f"cannot reach {HOST}" in (kiln.folder / "artifacts/car/report.html").read_text()
    (device.root / "ssh_config").write_text(config)
    assert "inspect:m:network" in kiln.run("report").built


def test_tuning_on_the_device_adds_to_the_file_here(kiln, device):
    device.registry(kiln, {"m": TINY})
    for count in (1, 2):
        kiln.run("tune:m", "minutes=0.0001")
        assert len(tuning_file.read_entries(kiln.folder / "tuning.txt", "car")) == count
    kiln.run("validate:m")


def test_tinygrad_searches_on_the_device_once_and_builds_replay_that(kiln, device):
    models = {name: one_layer(kiln, name, 8, seed) for seed, name in enumerate("mn")}
    env = {"BEAM_UPCAST_MAX": 2, "CPU_COUNT": 1}  # so that there is little to search
    device.registry(kiln, models, {"optimize": False, "env": env}).run("tune:m")
    lines = (kiln.folder / "tuning.txt").read_text()
    ((subject, key),) = re.findall(r"(\S+) found (\w+)", lines)
    assert "finished search" in lines

    # Which options win is up to the clock, so these take their place.
    kiln.write("tuning.txt", f"version 2\ncar {subject} found {key} UPCAST:1:2\ncar {subject} kept search\n")
    kiln.run("validate:m:network", "validate:n:network", "-n1")
    assert all(b"r_12_4_2_16" in artifact(kiln, name, "car") for name in models)
    assert is_relinked(kiln, "n", "network", "car")


def test_each_export_is_built_on_the_device(kiln, device, plain_tinygrad):
    layouts = ("generic", "sptg_supercombo", "iq_3")
    models = {name: entry_of(kiln, name) for name in layouts} | {
        "star": echo_entry(kiln, "supercombo", ["starpilot"], cameras=["128x64"]),
        "warp": {"onnx": {"synthetic": "split"}, "exports": ["iq_warp"], "cameras": ["1344x760"]},
        "driver": {"onnx": {"synthetic": "dmonitoring"}, "exports": ["dmonitoring"], "cameras": ["1344x760"]},
    }
    assert len([step for step in device.registry(kiln, models).run("export").ran if step.startswith("export:")]) == 6
    assert [error_of(kiln, name, plain_tinygrad, target="car") for name in layouts] == [0, 0, 0]
    star = kiln.build("star", "car")
    assert consume(plain_tinygrad, "starpilot", star / "starpilot", star / "onnx")[0] == 0


@needs_opencl
def test_a_thneed_file_is_built_on_a_device_that_also_has_pyopencl(kiln, device, tmp_path):
    needed = ("numpy", "pyopencl", "pytools", "platformdirs", "siphash24", "typing_extensions")
    device.ssh["python"] = bare_python(tmp_path / "python", *needed)
    device.registry(kiln, {"m": TINY | {"exports": ["thneed"]}}, {"extends": "opencl"}).run()
    kiln.run("target=opencl")
    there, here = (sorted(kiln.release("m", target).glob("thneed/*.thneed")) for target in ("car", "opencl"))
    assert there and [path.read_bytes() for path in there] == [path.read_bytes() for path in here]
    assert not any(device.home.iterdir())  # where the driver would keep its kernels


@contextlib.contextmanager
def executor_for(kiln, monkeypatch, task):
    """Gives the executor of a build of that task, and a function that makes a step's job."""
    for name, value in (kiln.env | {"MODELKILN_CACHE": str(kiln.cache)}).items():
        monkeypatch.setenv(name, value)
    with Project(load(kiln.folder), Variables()) as project, scratch_folder(project) as folder:
        steps = project.plan.with_needs([project.plan.steps[task]])

        def job_of(name):
            return Job.of(project, step := project.plan.steps[name], project.key(step), folder)

        yield SshExecutor(project, project.device, steps, threading.Event(), print), job_of


def test_the_device_is_reached_early_and_only_by_a_build_that_will_need_it(lone_kiln, device, monkeypatch):
    device.registry(lone_kiln, {"m": TINY}).run("metadata")
    before = device.connections
    with executor_for(lone_kiln, monkeypatch, "metadata:m:family") as (executor, job_of):
        assert not executor.execute(job_of("metadata:m:network"))
        assert not executor._device._early
    with executor_for(lone_kiln, monkeypatch, "compile:m:network") as (executor, job_of):
        assert not executor.execute(job_of("metadata:m:network"))
        wait_until(lambda: device.connections == before + 1)
        with pytest.raises(StageFailed, match="still running"):  # as when `tune` has waited for the device
            executor.execute(replace(job_of("probe:m"), deadline=time.monotonic()))
    assert device.connections == before + 1 and not device.processes()
