"""Footage that lies on a target's device."""

import shutil

import pytest

from modelkiln_runtime.errors import KilnError
from pipeline.execute.footage import bring
from pipeline.registry.load import load
from pipeline.variables import Variables
from stages.footage.recording import Recording
from tests.stages.footage.test_logs import write_segment
from tests.support.echo_models import write_echo_models
from tests.support.logs import event
from tests.support.ssh_device import needs_sshd

pytestmark = [needs_sshd, pytest.mark.slow]


def test_a_route_is_copied_once_and_outlives_the_devices_own(kiln, device, monkeypatch, capsys):
    drives = device.root / "data/media/0/realdata"
    for name, start, speed in (("a--b--0", 0, 5), ("a--b--1", 2, 6), ("a--c--0", 0, 7)):
        write_segment(drives / name, [event("carState", start, vEgo=speed)], range(start, start + 2))
    write_echo_models(kiln.folder / "staged", "split")
    model = {"onnx": "staged", "model_size": "16x8", "cameras": ["64x48"], "footage": f"car:{drives}/a--b"}
    device.registry(kiln, {"m": model})
    said = kiln.run("fetch:m:footage", "target=cpu").output
    assert "a--b--0 from the device" in said and "a--b--1" not in said
    for name, value in device.env.items():
        monkeypatch.setenv(name, value)

    def speeds(text):
        return [each.conditions.speed for each in Recording(bring(text, load(kiln.folder), Variables()), ["road"])]

    assert speeds(model["footage"]) == [5, 5, 6, 6] and "a--b--0" not in capsys.readouterr().err
    write_segment(drives / "a--b--1", [event("carState", 2, vEgo=8)], range(2, 5))  # it was still being recorded
    assert speeds(model["footage"]) == [5, 5, 8, 8, 8]
    assert speeds(f"car:{drives}/a--c--0/") == [7, 7]
    for text, message in {
        f"{drives}/gone": "not there, on this machine or on the device of car",
        "cra:/data": "cra, which is no target",
        "cpu:/data": "cpu, which has no `ssh`",
    }.items():
        with pytest.raises(KilnError, match=message):
            bring(text, load(kiln.folder), Variables())
    shutil.rmtree(drives)
    assert len(speeds(model["footage"])) == 5
    kiln.env["MODELKILN_SSH"] = "false"
    monkeypatch.setenv("MODELKILN_SSH", "false")
    assert len(speeds(model["footage"])) == 5 and "does not answer" in capsys.readouterr().err
    assert "fetch:m:footage" in kiln.run("fetch:m:footage", "target=cpu").ran
