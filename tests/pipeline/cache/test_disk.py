"""Each file's bytes are kept once, and nobody's edit reaches anyone else through that."""

import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from pipeline import deltas
from tests.support.disks import small_disk
from tests.support.kiln import TINY, Kiln

MIB = 1 << 20
MODEL = {"onnx": "m.onnx", "split": {"limit_mib": 3, "part_mib": 3}}  # its weights are in the parts too


def heavy(kiln, seed=0, **settings):
    """A project with one network of 4 MiB."""
    weights = numpy_helper.from_array(np.random.default_rng(seed).normal(0, 0.03, (1024, 1024)).astype("f4"), "w")
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 1024]) for name in "xy")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "m", [x], [y], [weights])
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), kiln.folder / "m.onnx"
    )
    return kiln.registry({"m": MODEL}, **{"targets": {"cpu": {"optimize": True}}} | settings)


def on_disk(*folders):
    statuses = (path.stat() for folder in folders for path in folder.rglob("*") if path.is_file())
    return sum({(status.st_dev, status.st_ino): status.st_size for status in statuses}.values())


def scribble(path):
    with path.open("r+b") as file:
        file.seek(MIB)
        file.write(b"scribble")


def compiled(result):
    return {task for task in result.built if task.startswith(("prepare", "compile"))}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    (kiln := heavy(Kiln(folder / "first", folder / "cache"))).run()
    kept = on_disk(kiln.folder / "artifacts", kiln.cache / "blobs", kiln.cache / "templates")
    return kiln, kept


@pytest.fixture
def kiln(cache, tmp_path):
    return heavy(Kiln(tmp_path / "project", shutil.copytree(cache[0].cache, tmp_path / "cache")))


def test_a_model_takes_at_most_twice_its_sources_and_its_release(cache):
    first, kept = cache
    assert kept <= 2 * ((first.folder / "m.onnx").stat().st_size + on_disk(first.release("m")))
    assert kept < 3.5 * 4 * MIB  # its source, its unit and its release
    assert deltas.read(first.build("m") / "prepared/network/weights.bin")
    assert not first.run().ran


@pytest.mark.slow
def test_packed_files_serve_a_new_toolchain_and_a_remote_cache(kiln, tmp_path):
    assert not compiled(kiln.run())
    heavy(kiln, cache={"remote": str(tmp_path / "remote"), "push": True})
    assert "the push" not in kiln.run().output
    elsewhere = heavy(Kiln(tmp_path / "elsewhere", tmp_path / "empty"), cache={"remote": str(tmp_path / "remote")})
    assert not compiled(elsewhere.run()) and elsewhere.released("m") == kiln.released("m")
    kiln.run("gc", "--max-gib", 0)
    kiln.registry({"m": MODEL | {"container": "oob"}}, targets={"cpu": {"optimize": True}})
    assert {task for task in kiln.run().ran if task.startswith(("prepare", "compile"))} == {"compile:m:network"}


def test_parts_that_are_about_to_be_replaced_are_not_unpacked(kiln):
    kiln.run()
    (part,) = (path for path in (kiln.build("m") / "parts").iterdir() if deltas.read(path) and path.suffix == ".p00")
    kiln.run("forget", "compile")
    assert kiln.run("compile").built == {"compile:m:network"} and deltas.read(part)
    shutil.rmtree(kiln.release("m"))
    kiln.run()
    kiln.run("verify")


def test_an_edit_in_place_reaches_no_other_file(kiln, tmp_path):
    other = heavy(Kiln(tmp_path / "other", kiln.cache))
    kiln.run(), other.run()
    good = other.released("m")
    scribble(max(kiln.release("m").iterdir(), key=lambda path: path.stat().st_size))
    assert kiln.run().ran == {"release:m"} and kiln.released("m") == good
    scribble(kiln.folder / "m.onnx")
    assert "fetch:m:network" in kiln.run("fetch").ran
    assert not other.run().ran and other.released("m") == good


@pytest.mark.slow
def test_an_edit_of_a_linked_file_is_found_by_all_who_share_it(kiln, tmp_path):
    other = heavy(Kiln(tmp_path / "other", kiln.cache))
    kiln.run(), other.run()
    good = other.released("m")
    scribble(kiln.build("m") / "network_tinygrad.pkl")
    for each in (other, kiln):
        shutil.rmtree(each.release("m"))
        each.run()
        assert each.released("m") == good


@pytest.mark.slow
def test_a_build_that_is_killed_while_it_unpacks_is_finished_by_the_next(kiln):
    kiln.run()
    shutil.rmtree(kiln.release("m"))
    script = """
        import os, runpy
        from pipeline.deltas import Delta
        Delta._pieces = lambda *_: os._exit(0)
        runpy.run_module("pipeline", run_name="__main__")
    """
    kiln.python(script)
    assert not kiln.release("m").exists()
    assert kiln.run().ran == {"release:m"}


@pytest.mark.slow
def test_a_single_step_gets_a_packed_input_whose_base_or_receipt_is_gone(kiln):
    kiln.run()
    kiln.run("clean", "compile")
    assert kiln.run("--single", "compile").ran == {"compile:m:network"}
    kiln.run()
    assert deltas.read(kiln.build("m") / "prepared/network/weights.bin")
    kiln.run("forget", "compile")
    (kiln.folder / "artifacts/cpu/receipts/m/prepare.network.json").unlink()
    assert kiln.run("--single", "compile").built == {"compile:m:network"}


def test_the_cache_may_be_on_another_disk(kiln, tmp_path):
    with small_disk(kiln.folder / "artifacts", "size=64m"):
        assert not compiled(kiln.run()) and not kiln.run().ran
        kiln.run("verify")


@pytest.mark.slow
def test_a_build_evicts_nothing_that_any_of_its_targets_needs(kiln):
    targets = {"cpu": {"optimize": True}, "plain": {"extends": "cpu", "optimize": False}}
    heavy(kiln, targets=targets, target=list(targets), cache={"max_gib": 1e-6}).run()
    (foreign := kiln.cache / "blobs" / ("a" * 64)).write_bytes(bytes(MIB))
    for words in (["target=cpu"], [], []):
        shutil.rmtree(kiln.folder / "artifacts" / "cpu" if words else kiln.folder / "artifacts")
        assert not compiled(kiln.run(*words)) and not foreign.exists()
    assert list(kiln.cache.glob("templates/*"))


@pytest.mark.slow
def test_a_build_spares_the_base_on_which_another_project_packed_a_file_of_its_own(kiln, tmp_path):
    kiln.run()
    targets, other = {"cpu": {"optimize": True}}, heavy(Kiln(tmp_path / "other", kiln.cache))
    other.registry({"m": MODEL | {"container": "oob"}}, targets=targets).run("compile")
    kiln.registry({"m": MODEL, "tiny": TINY}, targets=targets, cache={"max_gib": 1e-6}).run("fetch:tiny")
    shutil.rmtree(kiln.folder / "artifacts")
    assert not compiled(kiln.run("release:m"))
