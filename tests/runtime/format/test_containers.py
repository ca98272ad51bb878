"""The four containers. Whatever needs a device runs in tests/support/container_process.py."""

import io
import os
import pickle
import pickletools
import random
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from modelkiln_runtime.errors import KilnError, ReleaseError
from modelkiln_runtime.format import containers
from modelkiln_runtime.run.host import write_clang_shim
from tests.support import trees

ROOT = Path(__file__).parents[3]
FRAMED = containers.NAMES[1:]


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    compiler = Path(write_clang_shim(tmp_path_factory.mktemp("compiler")))

    def process(*arguments, device="CPU", tree=""):
        settings = {"DEV": device, "CC": str(compiler), "PARALLEL": "0", "CACHEDB": str(compiler.with_name("cache"))}
        settings["PYTHONPATH"] = os.pathsep.join([str(tree), os.environ.get("PYTHONPATH", "")])
        command = [sys.executable, "-m", "tests.support.container_process", *arguments]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | settings, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout

    return process


@pytest.fixture(scope="module")
def written(process, tmp_path_factory):
    folder = tmp_path_factory.mktemp("containers")
    process("write", folder)
    return folder


def dumps(value, name, **options):
    containers.dump(value, file := io.BytesIO(), name, **options)
    return file.getvalue()


@pytest.mark.parametrize("loader", ["load_from_parts", "load_as_a_fork"])
@pytest.mark.parametrize("name", containers.NAMES)
def test_a_jit_and_every_kind_of_buffer_come_back_in_a_new_process(process, written, name, loader):
    assert process("read", written, name, loader) == "all equal\n"


@pytest.mark.slow
@pytest.mark.parametrize("tinygrad", [name for name in trees.NAMES if name not in ("0.14.0", "patched")])
def test_they_come_back_under_other_tinygrads_too(process, tmp_path, tinygrad):
    process("write", tmp_path, tree=(tree := trees.tree(tinygrad, tmp_path)))
    for number, name in enumerate(containers.NAMES, trees.NAMES.index(tinygrad)):  # the trees take the loaders in turn
        loader = ("load_from_parts", "load_as_a_fork")[number % 2]
        assert process("read", tmp_path, name, loader, tree=tree) == "all equal\n"
    assert struct.unpack("<q", (tmp_path / "oob").read_bytes()[:8])[0] < 1 << 20  # the weights are outside the pickle


@pytest.mark.parametrize("name", ["oob", "arena"])
def test_the_pickle_holds_no_weights_and_names_nothing_of_ours(written, name):
    data = (written / name).read_bytes()
    opcodes = data[8 : 8 + struct.unpack("<q", data[:8])[0]]
    assert len(opcodes) < 1 << 20 < len(data) < 9 << 20
    assert b"tinygrad.device" in opcodes
    assert b"modelkiln" not in opcodes
    assert next(pickletools.genops(opcodes))[1] == 5


def test_an_arena_is_refused_when_short_or_on_another_device(process, written, tmp_path):
    with pytest.raises(RuntimeError, match=r"ReleaseError: .*built for CPU, and the default device is NULL"):
        process("read", written, "arena", "load_from_parts", device="NULL")
    (tmp_path / "arena").write_bytes((written / "arena").read_bytes()[:-1])
    with pytest.raises(RuntimeError, match=r"ReleaseError: .*truncated"):
        process("read", tmp_path, "arena", "load_from_parts")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["plain", "oob", "arena"])
def test_only_writing_plain_holds_a_second_copy_of_the_weights(process, tmp_path, name):
    copies = [float(process("growth", tmp_path, name, action)) for action in ("dump", "load")]
    assert (copies[0] > 0.5, copies[1] > 1.5) == (name == "plain", False)


@pytest.mark.parametrize("pickler", [pickle.Pickler, pickle._Pickler])
@pytest.mark.parametrize("name", containers.NAMES)
def test_arrays_come_back_and_the_given_pickler_has_its_say(name, pickler):
    class Rounding(pickler):
        def reducer_override(self, item):
            return (int, (int(item.real),)) if isinstance(item, complex) else NotImplemented

    rng = np.random.default_rng(4)
    for count in range(20):
        arrays = [rng.random(rng.integers(1, 5, 2)).astype(rng.choice(["f2", "f4", "?"])).T for _ in range(count)]
        number, loaded = containers.load(io.BytesIO(dumps((3j + 2, arrays), name, pickler=Rounding)), name)
        assert number == 2
        for ours, theirs in zip(loaded, arrays, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("name", containers.NAMES)
def test_a_file_cut_at_any_byte_is_refused(name):
    data = dumps([np.arange(5), np.ones(3)], name)
    for size in range(len(data)):
        with pytest.raises(ReleaseError, match="truncated"):
            containers.load(io.BytesIO(data[:size]), name)


@pytest.mark.parametrize("name", FRAMED)
def test_any_wrong_length_is_refused(name):
    rng, data = random.Random(5), dumps([np.arange(5)], name)
    for place in [10 if name == "iq" else 0] + ([] if name == "arena" else [len(data) - 48]):
        right = struct.unpack_from("<q", data, place)[0]
        for length in {-1, 0, 1 << 62, -(1 << 63), right - 1, right + 1, *rng.sample(range(400), 50)} - {right}:
            with pytest.raises(ReleaseError, match="damaged") as caught:
                containers.load(io.BytesIO(data[:place] + struct.pack("<q", length) + data[place + 8 :]), name)
            assert "MemoryError" not in str(caught.value)


@pytest.mark.parametrize("name", ["plain", "oob", "iq"])
def test_bytes_after_the_end_are_refused(name):
    with pytest.raises(ReleaseError, match=r"bytes follow|more buffers"):
        containers.load(io.BytesIO(dumps([np.arange(5)], name) + bytes(8)), name)


def test_the_wrong_container_is_refused():
    for name in set(containers.NAMES) - {"oob"}:
        with pytest.raises(ReleaseError, match=f"cannot load this {name} file"):
            containers.load(io.BytesIO(dumps([np.arange(5)], "oob")), name)
    with pytest.raises(KilnError, match="unknown container 'zip'"):
        dumps(1, "zip")
