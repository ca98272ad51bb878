"""What `load` refuses, and that it does so before it unpickles anything."""

import hashlib
import json
import os
import pickle
import shutil
import threading

import numpy as np
import pytest

from modelkiln_runtime import InputError, ReleaseError, load
from modelkiln_runtime.files import place
from modelkiln_runtime.format import manifest
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.run import host
from modelkiln_runtime.verify import verify
from tests.support.echo_releases import drive
from tests.support.kiln import TINY, edit_manifest
from tests.support.trees import released

PICKLE = "network_tinygrad.pkl"
X = np.linspace(-1, 1, 16)


@pytest.fixture
def copy_of(echoes, tmp_path):
    return lambda name: shutil.copytree(echoes.release(name), tmp_path / name)


def set_toolchain(**fields):
    return lambda folder: edit_manifest(folder, lambda record: record["toolchain"].update(fields))


def replace_pickle(folder, content):
    """With a manifest that agrees."""
    (folder / PICKLE).write_bytes(content)
    blob = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    edit_manifest(folder, lambda record: record["files"][PICKLE].update(blob))


def flip_a_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


class Tripwire:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


FAULTS = {
    "is not a release": lambda folder: (folder / "manifest.json").unlink(),
    "manifest.json is damaged": lambda folder: os.truncate(folder / "manifest.json", 100),
    "has format 99, and this runtime reads up to": lambda folder: edit_manifest(
        folder, lambda record: record.update(format_version=99)
    ),
    "lies outside the release": lambda folder: edit_manifest(
        folder, lambda record: record["files"].update({"../other": record["files"][PICKLE]})
    ),
    "a file is missing, .*network_metadata.pkl: copy or build": lambda folder: (
        folder / "network_metadata.pkl"
    ).unlink(),
    "has 10 bytes, not .*: copy or build": lambda folder: os.truncate(folder / PICKLE, 10),
    "sha256 is not the manifest's: copy or build": lambda folder: flip_a_bit(folder / PICKLE),
    "built with another tinygrad .*: rebuild .* or pass check_tinygrad=False": set_toolchain(tinygrad="0" * 64),
    r"built for another device, QCOM \(a630\).*build it for": set_toolchain(device="QCOM", arch="a630"),
    "built for another device.*this processor is": set_toolchain(arch="riscv64,generic"),
    "built for another device.*NOSUCH cannot be opened here": set_toolchain(warp_device="NOSUCH"),
}
if host.cpu_features():
    FAULTS["built for another device.*this processor lacks avx9000"] = set_toolchain(cpu_features=["avx9000"])


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_release_is_refused_before_anything_is_unpickled(copy_of, tmp_path, message):
    folder = copy_of("network")
    replace_pickle(folder, pickle.dumps(Tripwire(tmp_path / "unpickled")))
    FAULTS[message](folder)
    with pytest.raises(ReleaseError, match=message):
        load(folder)
    assert not (tmp_path / "unpickled").exists()


def test_a_gpus_release_is_refused_beside_another_processor_than_its_host_codes(copy_of, monkeypatch):
    set_toolchain(device="CL", env={"DEV": "CL;CPU:CLANG:riscv64,generic"})(folder := copy_of("network"))
    monkeypatch.setenv("DEV", "CL")
    with pytest.raises(ReleaseError, match=(why := "code for the processor riscv64,generic, and this processor is")):
        load(folder)
    assert why in verify(folder).not_run


def test_a_pickle_that_is_no_model_is_refused_once_the_checks_have_passed(copy_of, tmp_path):
    folder = copy_of("network")
    replace_pickle(folder, pickle.dumps(Tripwire(tmp_path / "unpickled")))
    with pytest.raises(ReleaseError, match=r"network does not run here .*: rebuild"):
        load(folder)
    assert (tmp_path / "unpickled").exists()


def test_a_path_that_is_no_folder_is_refused(tmp_path):
    with pytest.raises(ReleaseError, match="absent is not a release"):
        load(tmp_path / "absent")


def test_a_pickle_that_this_tinygrad_cannot_read_is_refused(copy_of):
    folder = copy_of("network")
    replace_pickle(folder, b"ctinygrad\nNoSuchClass\n.")
    with pytest.raises(ReleaseError, match="does not load under this tinygrad"):
        load(folder)


def test_the_selftest_still_decides_when_the_fingerprint_is_skipped(echoes, copy_of):
    folder = copy_of("network")
    set_toolchain(tinygrad="0" * 64)(folder)
    assert load(folder, check_tinygrad=False).run(x=X)["outputs"].shape == (1, 8)
    replace_pickle(folder, (echoes.release("sibling") / PICKLE).read_bytes())
    with pytest.raises(ReleaseError, match=r"network computes differently here .*: rebuild"):
        load(folder, check_tinygrad=False)


@pytest.mark.parametrize("unit", ["vision", "policy", "step", "warp_384x256"])
def test_every_unit_is_held_to_its_selftest(copy_of, unit):
    folder = copy_of("split_fused")
    edit_manifest(folder, lambda record: record["units"][unit].update(selftest="0" * 64))
    with pytest.raises(ReleaseError, match=f"{unit} computes differently here"):
        load(folder)


def test_parts_are_read_where_they_lie(copy_of):
    folder = copy_of("in_parts")
    before = sorted(folder.iterdir())
    parts = list(json.loads((folder / "manifest.json").read_text())["files"][PICKLE]["parts"])
    assert len(parts) == 2
    assert load(folder).run(x=X)["outputs"].shape == (1, 20000)
    assert sorted(folder.iterdir()) == before
    assert folder / PICKLE not in before
    flip_a_bit(folder / parts[1])
    with pytest.raises(ReleaseError, match=f"{parts[1]} is damaged"):
        load(folder)
    (folder / parts[1]).unlink()
    with pytest.raises(ReleaseError, match=f"a part is missing, .*{parts[1]}: copy or build"):
        load(folder)


def test_a_camera_must_be_one_that_was_released(echoes, copy_of):
    with pytest.raises(InputError, match=r"released for \(384, 256\), not \(1928, 1208\): add it to `cameras`"):
        load(echoes.release("split"), camera=(1928, 1208))
    folder = copy_of("split")
    edit_manifest(folder, lambda record: record["cameras"].append([384, 254]))  # its frames are as long
    edit_manifest(folder, lambda record: record["units"].update(warp_384x254=record["units"]["warp_384x256"]))
    with pytest.raises(InputError, match="no camera was chosen"):
        drive(load(folder), 1, traffic_convention=[1, 0])


@pytest.fixture
def swap_in(echoes, tmp_path):
    """Replaces the folder `live` as a build does."""

    def swap(name):
        place(str(shutil.copytree(echoes.release(name), tmp_path / "new")), str(tmp_path / "live"))
        for old in tmp_path.glob("new*"):
            shutil.rmtree(old)

    swap("network")
    return swap


def test_a_swap_between_the_manifest_and_the_files_gives_the_new_release(swap_in, tmp_path, monkeypatch):
    parse, swaps = manifest.parse, ["sibling"]

    def parse_then_swap(*arguments):
        if swaps:
            swap_in(swaps.pop())
        return parse(*arguments)

    monkeypatch.setattr(manifest, "parse", parse_then_swap)
    assert load(tmp_path / "live").name == "sibling"


def test_a_reader_gets_one_whole_release_while_builds_swap_it(echoes, swap_in, tmp_path):
    expected = {name: load(echoes.release(name)).run(x=X)["outputs"] for name in ("network", "sibling")}
    done, seen = threading.Event(), set()

    def keep_swapping():
        while not done.wait(0.002):
            swap_in("sibling")
            swap_in("network")

    builder = threading.Thread(target=keep_swapping)
    builder.start()
    try:
        for attempt in range(300):
            with Release(tmp_path / "live") as release:
                assert release.problems(PICKLE) == []
                seen.add(release.manifest.model)
            if attempt % 30 == 0:
                model = load(tmp_path / "live")
                assert (model.run(x=X)["outputs"] == expected[model.name]).all()
    finally:
        done.set()
        builder.join()
    assert seen == expected.keys()


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.11.0", "0.12.0"])
def test_a_file_that_an_older_tinygrad_loads_twice_follows_its_inputs_and_is_freed(kiln, version):
    target = {"tinygrad": str(tree := released(version)), "env": {"MODELKILN_WITHOUT": "canonical pickles"}}
    kiln.registry({"m": TINY}, targets={"cpu": target}).run()
    script = """
        import gc, sys, weakref
        sys.path.insert(0, sys.argv[1])
        import numpy as np, pytest
        from modelkiln_runtime import ReleaseError, load

        def output(model, level):
            inputs = {name: np.full(shape, level) for name, shape in model.input_shapes.items()}
            return model.run(**inputs)["outputs"].tolist()

        first = load(sys.argv[2])
        right = [output(first, level) for level in (0, 1)]
        second, jit = load(sys.argv[2]), weakref.ref(first._units["network"].jit)
        assert [output(second, level) for level in (0, 1)] == right != right[::-1]
        del first, second
        gc.collect()
        assert jit() is None
        third = load(sys.argv[2])
        assert [output(third, level) for level in (0, 1)] == right
        held = third._units["network"].call()["outputs"].uop.base
        del third
        gc.collect()
        with pytest.raises(ReleaseError, match="still in use"):
            load(sys.argv[2])
    """
    kiln.python(script, tree, kiln.release("m"), DEV="CPU")
