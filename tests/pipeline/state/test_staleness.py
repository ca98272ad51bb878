"""What doit's own check gets wrong, each through the real command."""

import os
import shutil

import onnx
import pytest

from tests.support.kiln import Kiln
from tests.support.small_onnx import write_dense

MODELS = {name: {"onnx": f"{name}.onnx"} for name in "ab"}


def kinds(steps):
    return {":".join(step.split(":")[:2]) for step in steps if not step.startswith("prepare:")}


def all_of(model):
    every = ("fetch", "metadata", "reference", "compile", "validate", "selftest", "split", "release")
    return {f"{kind}:{model}" for kind in every}


@pytest.fixture(scope="module")
def original(tmp_path_factory, shared_cache):
    kiln = Kiln(tmp_path_factory.mktemp("original"), shared_cache).registry(MODELS)
    for seed, name in enumerate(MODELS):
        write_dense(kiln.folder / f"{name}.onnx", seed)
    assert kinds(kiln.run().ran) == all_of("a") | all_of("b") | {"probe:a", "probe:b"}
    return kiln


@pytest.fixture
def built(original, kiln):
    """A copy elsewhere, so every test here also shows that a moved checkout reruns nothing."""
    shutil.copytree(original.folder, kiln.folder, dirs_exist_ok=True)
    return kiln


def test_a_second_run_a_comment_and_a_touch_rerun_nothing(built):
    assert built.run().ran == set()
    built.write("models.yaml", "# a comment\n" + (built.folder / "models.yaml").read_text())
    for path in built.folder.rglob("*"):
        os.utime(path)
    assert built.run().ran == set()


def test_new_content_under_the_old_date_and_size_reruns_just_that_model(built):
    built.run()  # so that the hashes are remembered
    path = built.folder / "a.onnx"
    before = path.stat()
    write_dense(path, seed=2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (before.st_size, before.st_ino)
    assert kinds(built.run().ran) - {"metadata:a"} == all_of("a") - {"metadata:a"}


@pytest.mark.parametrize("damage", ["edited", "truncated", "deleted"])
def test_a_damaged_output_is_made_again_and_nothing_after_it(built, damage):
    built.run()
    path = built.build("a") / "network_tinygrad.pkl"
    good, status = path.read_bytes(), path.stat()
    path.write_bytes({"edited": good[:-9] + b"x" + good[-8:], "truncated": good[:100], "deleted": b""}[damage])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    if damage == "deleted":
        path.unlink()
    assert built.run().ran == {"compile:a:network"}
    assert path.read_bytes() == good


def test_a_damaged_or_missing_file_in_a_release_is_put_right(built):
    (built.release("a") / "manifest.json").write_text("damaged")
    (built.release("b") / "network_metadata.pkl").unlink()
    assert built.run().ran == {"release:a", "release:b"}
    assert sorted(os.listdir(built.release("a"))) == sorted(os.listdir(built.release("b")))


def test_a_changed_key_reruns_just_what_reads_it(built):
    built.registry(MODELS | {"a": MODELS["a"] | {"behavior_version": "v15"}})
    assert built.run().ran == {"release:a"}
    built.registry(MODELS | {"b": MODELS["b"] | {"limits": {"kernels": 9}}})
    assert built.run().ran == {"release:a", "metadata:b:capabilities", "validate:b:network", "release:b"}


def test_a_changed_flag_recompiles_and_leaves_fetch_and_metadata(built):
    built.registry(MODELS, targets={"cpu": {"env": {"NOOPT": 1}}})
    assert kinds(built.run("compile:a").ran) == {"probe:a", "compile:a"}


def test_each_target_keeps_its_own_state(built):
    built.registry(MODELS, targets={"other": {"extends": "cpu"}})
    assert built.run("target=other", "fetch:a").ran == {"fetch:a:network"}
    assert built.run().ran == set()


@pytest.mark.slow
def test_changed_stage_code_reruns_the_stages_that_use_it(built, tmp_path):
    built.own_code(tmp_path / "code")
    assert built.run().ran == set()
    with (built.code / "stages/validate/pose.py").open("a") as file:
        file.write("assert True\n")
    assert built.run("validate:a").ran == {"validate:a:network", "validate:a:twin"}
    with (built.code / "modelkiln_runtime/format/containers.py").open("a") as file:
        file.write("assert True\n")
    assert kinds(built.run("compile:a").ran) == {"probe:a", "compile:a"}


@pytest.mark.slow
def test_a_new_camera_builds_just_its_warp_and_every_camera_is_released(kiln):
    model = {"m": {"onnx": {"synthetic": "split"}}}
    kiln.registry(model, cameras=["64x48"]).run()
    result = kiln.registry(model, cameras=["64x48", "130x98"]).run()
    assert result.ran == {f"{kind}:m:warp_130x98" for kind in ("compile", "validate", "selftest")} | {
        "reference:m:drive",
        "validate:m:drive",
        "validate:m:long",
        "split:m",
        "release:m",
    }
    assert sorted(path.name for path in kiln.release("m").glob("warp_*")) == [
        "warp_130x98_tinygrad.pkl",
        "warp_64x48_tinygrad.pkl",
    ]
    assert kiln.registry(model, cameras=["130x98"]).run().ran == result.ran - {
        f"{kind}:m:warp_130x98" for kind in ("compile", "validate", "selftest")
    }
    assert not (kiln.release("m") / "warp_64x48_tinygrad.pkl").exists()


def test_cleaning_a_group_cleans_its_leaves_and_never_a_source(built):
    built.run("clean", "compile:a", "fetch")
    assert not (built.build("a") / "network_tinygrad.pkl").exists()
    assert (built.build("b") / "network_tinygrad.pkl").exists()
    assert (built.folder / "a.onnx").exists()
    assert built.run().ran == {"fetch:a:network", "fetch:b:network", "compile:a:network"}


def test_forget_and_always_really_run_a_step(built):
    built.run("forget", "metadata:a:family")
    assert built.run().built == {"metadata:a:family"}
    assert built.run("-a", "-s", "metadata:b:family").built == {"metadata:b:family"}


def test_external_data_comes_along_and_counts_as_an_input(kiln):
    def save(seed):
        path = write_dense(kiln.folder / "src/m.onnx", seed)
        (path.parent / "weights.bin").unlink(missing_ok=True)
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)

    save(0)
    kiln.registry({"m": {"onnx": "src/m.onnx"}}).run()
    before = kiln.manifest("m")
    save(1)
    assert all_of("m") == kinds(kiln.run().ran)
    after = kiln.manifest("m")
    assert after["sources"]["network"]["model.onnx"] == before["sources"]["network"]["model.onnx"]
    assert after["units"]["network"]["selftest"] != before["units"]["network"]["selftest"]
