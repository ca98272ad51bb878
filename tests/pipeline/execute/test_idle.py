"""A run with nothing to do is remembered, for exactly as long as nothing is touched."""

import os
import shutil
import time

import pytest

from pipeline.execute import idle
from pipeline.project import Project
from pipeline.registry.load import load
from pipeline.variables import Variables
from tests.support.kiln import Kiln
from tests.support.small_onnx import write_dense


@pytest.fixture(scope="module")
def original(tmp_path_factory, shared_cache):
    kiln = Kiln(tmp_path_factory.mktemp("idle"), shared_cache)
    kiln.registry({"a": {"onnx": "sources/a.onnx"}, "b": {"onnx": "sources/a.onnx", "on_demand": True}})
    write_dense(kiln.folder / "sources/a.onnx")
    kiln.run()
    return kiln


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    """It holds a copy of the build, and a remembered run."""
    monkeypatch.setenv("MODELKILN_CACHE", str(original.cache))
    folder = shutil.copytree(original.folder, tmp_path / "project")
    monkeypatch.setattr(idle, "_COMMAND_BEGAN_NS", time.time_ns() + 10**10)
    remember(folder)
    time.sleep(0.02)  # a tick of the file system's clock
    assert find(folder)
    return folder


def remember(folder):
    with Project(load(folder), Variables()) as project:
        idle.remember(project, [], project.plan.with_needs(project.plan.select([]).steps), [])


def find(folder, *tasks, **variables):
    with Project(load(folder), Variables(**variables)) as project:
        return idle.find(project, tasks)


def test_the_same_run_says_the_same_without_a_plan(original, kiln):
    shutil.copytree(original.folder, kiln.folder, dirs_exist_ok=True)
    said = kiln.run().output
    (kiln.folder / "artifacts/cpu/junit.xml").unlink()
    script = "from pipeline import cli, project; project.make_plan = None; assert cli.main([]) == 0"
    assert "0 built" in said and "on demand" in said and kiln.python(script) == said
    assert (kiln.folder / "artifacts/cpu/junit.xml").exists()


@pytest.mark.parametrize(
    "name",
    [
        "sources/a.onnx",
        "artifacts/cpu/build/a/network_tinygrad.pkl",
        "artifacts/cpu/build/a/onnx/network/model.onnx",
        "artifacts/cpu/receipts/a/split.json",
        "artifacts/cpu/release/a/manifest.json",
    ],
)
def test_an_edit_under_the_old_date_and_size_is_seen(folder, name):
    before = (path := folder / name).stat()
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not find(folder)


@pytest.mark.parametrize(
    "name", ["tuning.txt", "sources/a.onnx.p00", "artifacts/cpu/build/a/onnx/network/x", "artifacts/cpu/release/a/x"]
)
def test_a_new_file_is_seen(folder, name):
    (folder / name).touch()
    assert not find(folder)


def test_other_tasks_variables_and_toolchains_are_seen(folder, monkeypatch):
    assert not find(folder, "release:b") and not find(folder, all=True)
    monkeypatch.setattr("modelkiln_runtime.run.host.clang_version", lambda: "clang 99")
    assert not find(folder)


def test_our_own_code_is_watched(folder):
    assert os.fsencode(idle.__file__) in find(folder).paths


def test_a_file_that_was_written_during_the_run_leaves_no_record(folder, monkeypatch):
    monkeypatch.setattr(idle, "_COMMAND_BEGAN_NS", time.time_ns())
    write_dense(folder / "sources/a.onnx", seed=1)
    remember(folder)
    assert not find(folder)


def test_an_edit_behind_a_link_to_a_folder_is_seen(folder, tmp_path):
    moved = (inner := folder / "artifacts/cpu/build/a/onnx").rename(tmp_path / "on another disk")
    inner.symlink_to(moved)
    remember(folder)
    assert find(folder)
    (moved / "network/model.onnx").write_bytes(b"edited")
    assert not find(folder)


def test_a_link_that_leads_elsewhere_is_seen(folder):
    (folder / "sources").rename(folder.parent / "first")
    write_dense(folder.parent / "second/a.onnx", seed=1)
    (folder.parent / "current").symlink_to("first")
    (folder / "sources").symlink_to(folder.parent / "current")
    remember(folder)
    assert find(folder)
    (folder.parent / "current").unlink()
    (folder.parent / "current").symlink_to("second")
    assert not find(folder)


def test_a_video_that_arrives_in_an_earlier_segment_is_seen(folder):
    (folder / "models.yaml").write_text("version: 1\nmodels: {a: {onnx: {synthetic: split}, footage: drive}}")
    for number in (0, 1):
        (folder / f"drive/route--{number}").mkdir(parents=True)
    (folder / "drive/route--1/fcamera.hevc").touch()
    remember(folder)
    assert find(folder)
    (folder / "drive/route--0/fcamera.hevc").touch()
    assert not find(folder)
