"""`install`, here and behind an SSH server."""

import os
import shutil

import pytest

from modelkiln_runtime.comma import state
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run import host
from pipeline.target.environment import BASELINES
from stages.protocol.install import Install
from stages.protocol.params import File
from stages.tools.install import run
from tests.support.fake_comma import FakeComma
from tests.support.kiln import TINY
from tests.support.shipping import KEYS, write_supercombo
from tests.support.ssh_device import Device, bare_python, needs_sshd

PICKLE = "driving_tinygrad.pkl"
STOCK = {f"{PICKLE}.chunk0{number}of03": "stock" for number in (1, 2, 3)} | {f"{PICKLE}.chunkmanifest": "3"}
OTHERS = {"notes.txt": "mine", f"big_{PICKLE}": "the eGPU's"}


def models(kiln, *names):
    entry = KEYS | {"exports": {"openpilot": {"layout": "supercombo"}}}
    paths = (write_supercombo(kiln.folder / name / "driving_supercombo.onnx", seed) for seed, name in enumerate(names))
    return {path.parent.name: entry | {"onnx": path.parent.name} for path in paths}


def stocked(folder):
    folder.mkdir(parents=True)
    for name, text in (STOCK | OTHERS).items():
        (folder / name).write_text(text)
    return folder


def content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_what_cannot_be_installed_is_refused_before_the_folder_is_made(kiln):
    kiln.registry({"m": TINY})
    assert "there is no model n" in kiln.fail("install", "n", "--to", "car").output
    assert "has no release yet" in kiln.fail("install", "m", "--to", "car").output
    assert "no install to undo" in kiln.fail("install", "--to", "car", "--undo").output
    assert not (kiln.folder / "car").exists()


def test_it_keeps_clear_of_the_floor_where_recordings_are_deleted(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(bytes(100))
    monkeypatch.setattr(state, "spare_bytes", lambda folder: 99)
    with pytest.raises(KilnError, match="would delete recorded drives"):
        run.run(Install(str(tmp_path / "models"), "m", "file", {"file": (File(tmp_path / "file"),)}), None)
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.slow
def test_installs_replace_each_other_and_are_undone_in_turn(kiln, tmp_path):
    entries, folder = models(kiln, "a", "b"), stocked(tmp_path / "fork/models")
    kiln.registry(entries).run()
    stock, car, to = content(folder), FakeComma(tmp_path / "car"), ("--to", folder)

    def exported(model):
        expected = {f"{model}.{path.name}": path.read_bytes() for path in kiln.release(model).rglob("openpilot.*.npz")}
        return content(kiln.release(model) / "openpilot") | expected | {name: stock[name] for name in OTHERS}

    assert "openpilot is driving" in kiln.fail("install", "a", *to, **car.drive(True).env).output
    (tmp_path / "fork/tinygrad_repo/tinygrad").mkdir(parents=True)
    assert "built with another tinygrad than" in kiln.fail("install", "a", *to).output
    shutil.rmtree(tmp_path / "fork/tinygrad_repo")
    assert sorted(os.listdir(folder)) == sorted(stock) and content(folder) == stock

    for model in ("a", "b"):
        assert "selftests" in kiln.run("install", model, *to).output
        assert content(folder) == exported(model)
    assert "already" in kiln.run("install", "b", *to).output
    assert "undo any later install first" in kiln.fail("install", "a", *to, "--undo").output
    kiln.run("install", *to, "--undo")
    assert content(folder) == exported("a")
    kiln.run("install", "a", *to, "--undo")
    assert sorted(os.listdir(folder)) == sorted(stock) and content(folder) == stock

    kiln.registry(entries | {"a": entries["a"] | {"onnx": "b"}})
    assert "is stale" in kiln.fail("install", "a", *to).output
    files = {path.name: (File(path),) for path in (kiln.release("b") / "openpilot").iterdir()}
    files[f"{PICKLE}.chunk01of01"] = (File(kiln.release("a") / f"openpilot/{PICKLE}.chunk01of01"),)
    with pytest.raises(KilnError, match=r"nothing was installed: .*sha256"):
        run.run(Install(str(folder), "b", "b.openpilot.manifest.json", files), None)
    assert content(folder) == stock


@pytest.mark.slow
@needs_sshd
def test_over_ssh_a_cross_build_is_checked_on_the_device_and_its_parts_are_joined(kiln, tmp_path):
    device = Device(tmp_path / "device", bare_python(tmp_path / "python", "numpy"))
    write_supercombo(kiln.folder / "m/driving_supercombo.onnx", padding_mib=3)
    entry = KEYS | {"onnx": "m", "exports": ["starpilot"], "split": {"limit_mib": 1, "part_mib": 1}}
    cross = {"cross": True, "arch": f"{host.machine()},{BASELINES[host.machine()]}"}
    device.registry(kiln, {"m": entry}, cross).run()
    to = ("--to", folder := device.root / "data/models")
    assert "whole path" in kiln.fail("install", "m", "--to", "models").output
    assert "parity" in kiln.run("install", "m", *to).output
    parts = sorted((kiln.release("m", "car") / "starpilot").glob("*.pkl.p0?"))
    installed = content(folder)
    assert len(parts) > 1 and installed[f"m_{PICKLE}"] == b"".join(part.read_bytes() for part in parts)
    device.drive(True)
    assert "openpilot is driving" in kiln.fail("install", "m", *to, "--undo").output
    assert content(folder) == installed
