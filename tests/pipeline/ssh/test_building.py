"""Builds on a device behind a real OpenSSH server."""

import pytest

from tests.support.kiln import TINY, Kiln
from tests.support.rebuilding import is_relinked
from tests.support.ssh_device import HOST, assert_same_release, needs_sshd
from tests.support.trees import released

pytestmark = needs_sshd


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
        code = {file for file in device.files() if file[0] in device.package_files()}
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
    elsewhere = Kiln(tmp_path / "checkout", kiln.cache)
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


@pytest.mark.slow
def test_a_release_under_an_older_tinygrad_equals_the_local_one(kiln, device):
    older = {"tinygrad": str(released("0.13.0"))}
    device.registry(kiln, {"m": TINY}, older, targets={"cpu": older}).run()
    kiln.run("target=cpu")
    assert_same_release(kiln, "m")
