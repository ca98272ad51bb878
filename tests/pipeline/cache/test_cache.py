"""The step cache, and what keeps the cache folder within its size."""

import fcntl
import os
import shutil
import threading
import time

import pytest

from modelkiln_runtime.files import locked
from pipeline.cache.eviction import collect
from tests.support.kiln import Kiln
from tests.support.small_onnx import write_dense

MIB = 2**20
HOUR = 3600


def costly(steps):
    kinds = ("metadata", "reference", "prepare", "compile", "validate", "selftest")
    return {step for step in steps if step.split(":")[0] in kinds}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Two models of one file, built at the same moment."""
    folder = tmp_path_factory.mktemp("cached")
    kiln = Kiln(folder / "project", folder / "cache").probed().registry({name: {"onnx": "m.onnx"} for name in "ab"})
    write_dense(kiln.folder / "m.onnx")
    return kiln, kiln.run("-n", 4)


@pytest.fixture
def built(original, cold_kiln):
    shutil.copytree(original[0].folder, cold_kiln.folder, dirs_exist_ok=True)
    shutil.copytree(original[0].cache, cold_kiln.cache)
    return cold_kiln.registry({"a": {"onnx": "m.onnx"}})


def test_what_models_share_is_compiled_and_validated_once(original):
    for kind in ("compile", "validate"):
        steps = {f"{kind}:a:network", f"{kind}:b:network"}
        assert len(steps & original[1].built) == len(steps & original[1].restored) == 1


def test_reverting_an_edit_restores(built):
    manifest = built.manifest("a")
    write_dense(built.folder / "m.onnx", seed=1)
    assert "compile:a:network" in built.run().built
    write_dense(built.folder / "m.onnx")
    result = built.run()
    assert "compile:a:network" in result.restored and not costly(result.built)
    assert built.manifest("a") == manifest


def test_cleaning_and_renaming_restore(built):
    built.run("clean")
    result = built.registry({"a": {"onnx": "m.onnx"}, "renamed": {"onnx": "m.onnx"}}).run()
    assert {"validate:a:network", "validate:renamed:network"} <= result.restored and not costly(result.built)


@pytest.mark.parametrize("folder", ["steps", "blobs"])
def test_a_damaged_entry_is_a_miss(built, folder):
    manifest = built.manifest("a")
    for file in (built.cache / folder).iterdir():
        file.write_bytes(file.read_bytes()[:-2] + b"0!")
    shutil.rmtree(built.folder / "artifacts")
    assert not built.run().restored
    assert built.manifest("a") == manifest


def plant(cache, name, mib=1, age=0):
    path = cache / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.truncate(mib * MIB)
    os.utime(path, (time.time() - age,) * 2)
    return path


def test_a_build_evicts_what_was_used_least_recently(built):
    for file in built.cache.glob("*/*"):
        os.utime(file, (time.time() - 3 * HOUR,) * 2)
    unused = plant(built.cache, f"downloads/{'a' * 64}", mib=40, age=2 * HOUR)
    recent = plant(built.cache, f"blobs/{'b' * 64}", mib=40, age=HOUR)
    built.registry({"a": {"onnx": "m.onnx"}}, cache={"max_gib": 60 / 1024})
    for _ in range(2):  # the oldest entries of all are used again, and so outlive the download
        shutil.rmtree(built.folder / "artifacts")
        assert not costly(built.run().built)
        assert recent.exists() and not unused.exists()


def test_gc_can_empty_the_cache_of_a_real_build(built):
    for path in built.cache.glob("*/*.tmp"):  # of a fork that was ended as it wrote. A fresh one is rightly kept.
        os.utime(path, (time.time() - 2 * HOUR,) * 2)
    before = sorted(built.cache.glob("*/*"))
    assert "would remove" in built.run("gc", "--max-gib", 0, "--dry-run").output
    assert sorted(built.cache.glob("*/*")) == before
    built.run("gc", "--max-gib", 0)
    assert before and not [path for path in built.cache.rglob("*") if path.is_file()]


@pytest.mark.parametrize("limit", ["-1", "nan", "big"])
def test_gc_refuses_what_is_no_size(cold_kiln, limit):
    kept = plant(cold_kiln.cache, f"blobs/{'a' * 64}")
    assert "--max-gib" in cold_kiln.fail("gc", f"--max-gib={limit}").output
    assert kept.exists()


def test_what_killed_builds_left_goes_and_what_running_ones_write_stays(tmp_path):
    names = (f"blobs/{'a' * 32}.tmp", f"steps/{'b' * 64}.{'c' * 32}.tmp", "downloads/.unpinned-x1/partial")
    for name in names:
        plant(tmp_path, name, age=2 * HOUR)
    for name in ("locks/free", f"downloads/{'d' * 64}.lock"):
        plant(tmp_path, name, mib=0)
    fresh = [plant(tmp_path, f"kernels/{'e' * 32}.tmp"), plant(tmp_path, f"downloads/{'f' * 64}.partial", age=2 * HOUR)]
    with locked(str(held := tmp_path / "locks/held")):
        collect(tmp_path, 1)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {*fresh, held}


def test_a_download_or_a_database_in_use_is_not_evicted(tmp_path):
    files = [plant(tmp_path, f"tinygrad/{'a' * 16}.{suffix}") for suffix in ("db", "db-wal")]
    with plant(tmp_path, f"tinygrad/{'a' * 16}.lock", mib=0).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        assert collect(tmp_path, 0).remaining["tinygrad"] == 2 * MIB
        assert all(file.exists() for file in files)
    assert collect(tmp_path, 0).freed == 2 * MIB


def test_the_folder_of_a_failed_models_command_counts_and_is_evicted(tmp_path):
    plant(tmp_path, "models/v1.2/artifacts/qcom/build/big.pkl", mib=3)
    plant(tmp_path, "models/v1.2.lock", mib=0)
    assert collect(tmp_path, 1).remaining["models"] == 3 * MIB
    collect(tmp_path, 0)
    assert not os.listdir(tmp_path / "models")


def test_a_users_own_files_are_never_removed(tmp_path):
    names = (
        "notes.txt",
        "downloads/model.onnx",
        "downloads/draft.tmp",
        "locks/door.txt",
        f"photos/{'a' * 64}",
        "models/mine/model.onnx",
        "models/uv.lock",
        "models/failed.steps/driving_vision.onnx",
        f"downloads/{'a' * 16}",
        f"blobs/{'a' * 64}/rlog",
        "tinygrad/beam-notes",
    )
    files = [plant(tmp_path, name, age=9 * HOUR) for name in names]
    files += [plant(tmp_path, name, mib=0) for name in ("models/mine.lock", "locks/.gitkeep")]
    plant(tmp_path, "models/failed.steps/artifacts/cpu/build/m.pkl")
    plant(tmp_path, "models/failed.steps.lock", mib=0)
    collect(tmp_path, 0)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(files)


def test_a_lock_that_is_tidied_away_while_awaited_is_taken_anew(tmp_path):
    path, waiting, found = tmp_path / "lock", threading.Event(), []

    def wait():
        with locked(str(path), waiting.set):
            found.append(path.exists())

    with locked(str(path)):
        (thread := threading.Thread(target=wait)).start()
        waiting.wait()
        path.unlink()
    thread.join()
    assert found == [True]
