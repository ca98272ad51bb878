"""No command removes a file that modelkiln did not write."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from modelkiln_runtime import files
from modelkiln_runtime.errors import KilnError
from pipeline import own_files
from tests.support.disks import small_disk
from tests.support.kiln import ROOT, TINY, Kiln
from tests.support.small_onnx import write_dense

STORED = ROOT / "tests/format_1_project/releases/cpu"
CHANGED = TINY | {"behavior_version": "v15"}


@pytest.fixture(scope="module")
def first_build(tmp_path_factory, shared_cache):
    kiln = Kiln(tmp_path_factory.mktemp("own"), shared_cache).registry({"m": TINY})
    kiln.run()
    return kiln


@pytest.fixture
def built(kiln, first_build):
    shutil.copytree(first_build.folder, kiln.folder, dirs_exist_ok=True)
    return kiln


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return {folder / name for name in names}


def files_below(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def replace(new, path):
    own_files.swap_in(str(new), str(path), own_files.to_keep(str(new), str(path), own_files.of_release(str(path))))


def test_a_users_files_outlive_a_build_a_clean_and_a_prune(built):
    target = built.folder / "artifacts/cpu"
    theirs = plant(built.release("m"), "NOTES.md", "drives/1/log", "network_tinygrad.pkl.sha256")
    theirs |= plant(target, "build/m/notes.json", "build/mine/a_tinygrad.pkl", "logs/m/mine.log", "receipts/m/a.json")
    theirs |= plant(target, "release/site/manifest.json")
    assert built.run().ran == set()
    result = built.registry({"m": CHANGED}).run()
    assert result.ran == {"release:m"} and "NOTES.md, drives" in " ".join(result.output.split())
    for folder in (built.release("m"), built.build("m")):
        theirs |= files_below(shutil.copytree(folder, folder.with_name("m.known-good"))).keys()
    theirs.add(shutil.copy(pickle := built.build("m") / "network_tinygrad.pkl", pickle.with_suffix(".good")))
    built.run("forget", "fetch")
    assert "kept artifacts/cpu/release/m/NOTES.md" in built.run("clean", "release", "fetch").output
    assert sorted(os.listdir(built.release("m"))) == ["NOTES.md", "drives", "network_tinygrad.pkl.sha256"]
    built.run()
    built.registry({}).run("clean", "--prune")
    assert {path for folder in target.glob("[!.]*") for path in files_below(folder)} == theirs


def test_prune_removes_a_target_that_has_left_the_registry_but_no_copy_or_built_in_one(built):
    built.registry({"m": TINY}, targets={"old": {"extends": "cpu"}}).run("target=old")
    artifacts, old = built.folder / "artifacts", built.folder / "artifacts/old"
    copy = shutil.copytree(old, artifacts / "old.known-good")
    theirs, before = plant(old, "release/m/NOTES.md"), files_below(copy) | files_below(artifacts / "cpu/release")
    built.registry({"m": TINY}, target="qcom")
    assert "artifacts/old/" not in built.run("clean", "--prune", "target=qcom").output
    assert "would clean artifacts/old/release/m" in built.run("clean", "--prune", "-n").output
    assert (old / "release/m/manifest.json").exists()
    assert "kept artifacts/old.known-good" in built.run("clean", "--prune").output
    assert files_below(old).keys() == theirs
    assert files_below(copy) | files_below(artifacts / "cpu/release") == before

    shutil.rmtree(old)
    copy.rename(old)
    (link := artifacts / "cuda").symlink_to(old)
    built.run("clean", "--prune")
    assert (link / "release/m/manifest.json").exists()
    link.unlink()
    built.run("clean", "--prune")
    assert not old.exists()


@pytest.mark.parametrize("command", ["compile", "clean"])
@pytest.mark.slow
def test_an_output_that_a_step_no_longer_has_is_removed(kiln, command):
    kiln.registry({"m": TINY}, targets={"cpu": {"optimize": True}}).run("compile")
    prepared, kernels = kiln.build("m") / "prepared", kiln.build("m") / "records/network.kernels.json"
    copy = shutil.copy(kernels, prepared / "mine.json")
    kiln.run("forget", "prepare")
    kiln.registry({"m": TINY}, targets={"cpu": {"optimize": False}}).run(command)
    assert list(files_below(prepared)) == [copy] and not kernels.exists()


def test_a_file_that_would_pass_for_an_output_is_named_and_kept(built):
    theirs = plant(built.release("m"), "network_tinygrad.pkl.chunk01of01") | plant(
        built.build("m"), "onnx/network/mine"
    )
    for name in ("onnx/network/mine", "network_tinygrad.pkl.chunk01of01"):
        assert f"{name} is in the way" in " ".join(built.fail().output.split())
        (path := next(path for path in theirs if path.match(name))).rename(built.folder / path.name)
    built.run()


def test_a_release_that_is_a_link_is_written_through_and_never_cleaned(built, tmp_path):
    served = built.release("m").rename(tmp_path / "served")
    built.release("m").symlink_to(served)
    (index,) = plant(served, "index.html")
    built.registry({"m": CHANGED}).run()
    assert built.release("m").is_symlink() and "v15" in (served / "manifest.json").read_text() and index.exists()
    before = files_below(served)
    built.run("clean", "release")
    built.registry({}).run("clean", "--prune")
    assert built.release("m").is_symlink() and files_below(served) == before


def test_a_plain_file_in_a_folders_place_is_not_cleaned(built):
    shutil.rmtree(built.release("m"))
    shutil.rmtree(built.build("m") / "onnx/network")
    theirs = plant(built.release(""), "m") | plant(built.build("m"), "onnx/network")
    assert "kept artifacts/cpu/release/m" in built.run("clean").output
    assert {path for name in ("build", "release") for path in files_below(built.build("").parent / name)} == theirs


def test_the_releases_and_the_builds_may_lie_on_disks_of_their_own(kiln):
    with small_disk(kiln.release(""), "size=8m"), small_disk(kiln.build(""), "size=8m"):
        for model in (TINY, CHANGED):
            kiln.registry({"m": model}).run()
        assert kiln.manifest("m")["behavior_version"] == "v15" and os.listdir(kiln.release("")) == ["m"]


def test_a_release_that_is_itself_a_mount_is_refused(tmp_path):
    with small_disk(tmp_path / "m", "size=1m"), pytest.raises(KilnError, match="mount the folder above it"):
        replace(shutil.copytree(STORED / "echo", tmp_path / "new"), tmp_path / "m")


def test_a_move_that_cannot_rename_copies(tmp_path, monkeypatch):
    def place(new, path):
        if "scratch" in new:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        files.place(new, path)

    monkeypatch.setattr(own_files, "place", place)
    for model in ("dm", "echo"):
        replace(shutil.copytree(STORED / model, tmp_path / "scratch/new"), tmp_path / "release/m")
    own_files.move_in(str(*plant(tmp_path, "scratch/file")), str(tmp_path / "release/file"))
    assert own_files.names_in(str(tmp_path / "release/m")) == own_files.names_in(str(STORED / "echo"))
    assert sorted(os.listdir(tmp_path / "release")) == ["file", "m"]


def test_a_link_may_lead_to_another_disk(tmp_path):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as disk:
        (served := Path(disk, "served")).mkdir(0o750)
        (tmp_path / "m").symlink_to(served)
        replace(shutil.copytree(STORED / "echo", tmp_path / "new"), tmp_path / "m")
        assert own_files.names_in(str(served)) == own_files.names_in(str(STORED / "echo"))
        assert (os.listdir(disk), served.stat().st_mode & 0o777) == (["served"], 0o750)


@pytest.mark.parametrize(("to", "cause"), [(".", "holds the project"), ("dm", "another model")])
def test_a_link_to_the_project_or_to_another_models_release_is_refused(tmp_path, to, cause):
    shutil.copytree(STORED / "dm", tmp_path / "dm")
    (tmp_path / "m").symlink_to(to)
    with pytest.raises(KilnError, match=cause):
        replace(shutil.copytree(STORED / "echo", tmp_path / "new"), tmp_path / "m")


@pytest.mark.parametrize("exchanges", [True, False])
@pytest.mark.parametrize("old", sorted(STORED.iterdir()), ids=lambda folder: folder.name)
def test_a_stored_release_is_replaced_whole_once_the_new_one_is_on_the_disk(tmp_path, monkeypatch, old, exchanges):
    path, new = shutil.copytree(old, tmp_path / "release/m"), tmp_path / "new"
    plant(new, "manifest.json", "export/a.pkl")
    plant(path, "export/NOTES.md")
    plant(path.parent, ".swap-m.killed00/new/manifest.json", ".swap-m.killed01/new.old/NOTES.md")
    (path / "latest").symlink_to("nowhere")
    synced, fsync, inodes = [], os.fsync, {each.stat().st_ino for each in (new, *new.rglob("*"))}
    monkeypatch.setattr(
        os,
        "fsync",
        lambda file: (fsync(file), synced.append((os.fstat(file).st_ino, (path / "export/a.pkl").exists()))),
    )
    if not exchanges:
        monkeypatch.setattr(files, "_exchange", lambda *_: False)
    replace(new, path)
    assert {(inode, False) for inode in inodes} | {(path.parent.stat().st_ino, True)} <= set(synced)
    assert own_files.names_in(str(path.parent)) == {
        ".swap-m.killed01/new.old/NOTES.md",
        "m/manifest.json",
        "m/export/a.pkl",
        "m/export/NOTES.md",
        "m/latest",
    }


def test_stored_releases_are_cleaned_and_pruned_whole(kiln):
    shutil.copytree(STORED, kiln.release(""))
    kiln.registry({"echo": TINY}).run("clean", "--prune")
    assert os.listdir(kiln.release("")) == ["echo"]
    kiln.run("clean")
    assert os.listdir(kiln.release("")) == []


def test_skipping_a_stale_step_releases_nothing(built):
    before = files_below(built.release("m"))
    assert built.run("-a", "-s", "release:m").built == {"release:m"}
    built.registry({"m": TINY | {"limits": {"step_ms": 1e-6}}})
    assert "validate:m:network is stale" in built.fail("-s", "release:m").output
    built.registry({"m": TINY}, targets={"cpu": {"env": {"NOOPT": "1"}}})
    assert "is stale: build again" in " ".join(built.fail("-s", "release:m").output.split())
    assert files_below(built.release("m")) == before


def test_convert_leaves_its_input_in_the_caches_folder_for_it(kiln):
    (folder := kiln.cache / "models/kept.steps").mkdir(parents=True, exist_ok=True)
    write_dense(folder / "m.onnx")
    kiln.run("convert", folder / "m.onnx", "--id", "kept", "--format", "modelkiln", "--output-dir", "out")
    assert os.listdir(folder) == ["m.onnx"]
