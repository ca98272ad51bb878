"""The thneed reader and the replay, on a queue written by hand."""

import json
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from modelkiln_runtime.errors import InputError, KilnError, ReleaseError
from modelkiln_runtime.format.thneed_file import Image, KernelLaunch, Memory, Port, Queue, decode, encode
from stages.export import framing
from tests.support.devices import needs_opencl

SOURCE = """__kernel void scale(__global float4 *out, __global float4 *x, read_only image2d_t weights, int bias) {
  int at = get_global_id(0);
  out[at] = x[at] * read_imagef(weights, (int2)(0, at)) + (float)bias;
}"""
X, WEIGHTS, OUT = (number.to_bytes(8, "little") for number in (1, 0x22FF5C, 3))
ROWS = np.pad(np.arange(8, dtype=np.float16).reshape(2, 4), ((0, 0), (0, 28)))
QUEUE = Queue(
    objects={X: Memory(32), WEIGHTS: Memory(128, Image(1, 2, 64, False), ROWS.tobytes()), OUT: Memory(32)},
    programs={"scale": SOURCE},
    launches=(KernelLaunch("scale", (2,), (1,), (OUT, X, WEIGHTS, (5).to_bytes(4, "little"))),),
    inputs=(Port("x", X, 32, "float32", (2, 4)),),
    outputs=(Port("outputs", OUT, 32, "float32", (8,)),),
)


def edited(change):
    data = encode(QUEUE)
    end = 4 + int.from_bytes(data[:4], "little")
    header = json.loads(data[4:end].decode("latin-1"))
    change(header)
    text = json.dumps(header).encode()
    return len(text).to_bytes(4, "little") + text + data[end:]


@pytest.fixture
def replay(tmp_path):
    from modelkiln_runtime.thneed import Thneed

    def load(data):
        (tmp_path / "a.thneed").write_bytes(data)
        return Thneed(tmp_path / "a.thneed")

    return load


@pytest.mark.parametrize(
    "change",
    [
        lambda header: header["objects"][1].update(row_pitch=32),  # in values
        lambda header: header["kernels"][0].update(global_work_size=[1], local_work_size=[2]),
        lambda header: header["kernels"][0]["args"].reverse(),
        lambda header: header["inputs"][0].update(size=8),
        lambda header: header.update(launches=header.pop("kernels")),
    ],
)
def test_a_file_that_only_our_own_reader_would_take_for_the_queue_is_caught(change):
    framing.check_thneed(encode(QUEUE), QUEUE)
    with pytest.raises(KilnError, match="otherwise than we do"):
        framing.check_thneed(edited(change), QUEUE)


def test_a_queue_is_read_as_it_was_written():
    queue = replace(QUEUE, programs={"scale": b"\0\xff", "other": SOURCE}, inputs=(Port("ü道🚗", X, 32),))
    assert decode(encode(queue), "a") == queue
    assert b"\xff" in encode(QUEUE).partition(b"binaries")[0]  # an id's bytes are not escaped


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "cut short"),
        (encode(QUEUE)[:-1], "cut short"),
        (encode(QUEUE) + b"\0", "1 bytes follow"),
        (b"version https://git-lfs.github.com/spec/v1\n", "cut short"),
        (edited(lambda header: header.update(version=2)), "not version 1"),
        (edited(lambda header: header["objects"][1].update(width=9)), "rows do not fit"),
        (edited(lambda header: header["objects"].pop(0)), "bad arguments"),
        (edited(lambda header: header["kernels"][0].update(name="gone")), "no program"),
        (edited(lambda header: header["kernels"][0].update(local_work_size=None)), "local_work_size"),
        (edited(lambda header: header["outputs"][0].update(size=64)), "no buffer of its size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_with_its_name_and_the_cause(data, cause):
    with pytest.raises(ReleaseError, match=f"a.thneed is not a sound thneed file: .*{cause}"):
        decode(data, "a.thneed")


def test_no_damage_to_the_header_ends_in_another_error():
    chance, refused = random.Random(1), 0

    def spoil(node):
        key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if node[key] and isinstance(node[key], dict | list) and chance.random() < 0.8:
            return spoil(node[key])
        node[key] = chance.choice([None, -1, 0, 7, 2**70, 1.5, True, "", "道", [], [[]], {}, {"a": 1}])
        return None

    for _ in range(1000):
        flipped = bytearray(encode(QUEUE))
        flipped[chance.randrange(len(flipped))] = chance.randrange(256)
        for data in (edited(spoil), bytes(flipped)):
            try:
                decode(data, "a")
            except ReleaseError:
                refused += 1
    assert refused > 1000


@needs_opencl
def test_a_replay_needs_no_tinygrad(tmp_path):
    (tmp_path / "a.thneed").write_bytes(encode(QUEUE))
    script = (
        "import sys, numpy; sys.modules['tinygrad'] = None\n"
        "from modelkiln_runtime.thneed import Thneed\n"
        "print(Thneed(sys.argv[1])(x=numpy.full((2, 4), 2.0))['outputs'].tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.thneed"])
    assert json.loads(printed) == [5 + 2 * weight for weight in range(8)]


@needs_opencl
def test_threads_take_turns_and_a_forked_child_is_refused(kiln, tmp_path):
    (tmp_path / "a.thneed").write_bytes(encode(QUEUE))
    script = """
        import os, signal, sys, numpy
        from concurrent.futures import ThreadPoolExecutor
        from modelkiln_runtime import ReleaseError
        from modelkiln_runtime.thneed import Thneed
        model = Thneed(sys.argv[1])
        call = lambda number: model(x=numpy.full((2, 4), float(number)))["outputs"][1]
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(call, range(400))) == list(range(5, 405))
        if not os.fork():
            signal.alarm(20)
            try:
                call(0)
            except ReleaseError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "was forked" in kiln.python(script, tmp_path / "a.thneed")


@needs_opencl
def test_a_file_from_another_writer_takes_bytes_and_gives_floats(replay):
    def strip(header):
        del header["version"], header["outputs"][0]["name"]
        for port in (*header["inputs"], *header["outputs"]):
            del port["dtype"], port["shape"]

    model = replay(edited(strip))
    assert model(x=np.ones(8, np.float32))["outputs"].tolist() == list(range(5, 13))
    with pytest.raises(InputError, match="takes 32 bytes, not 64"):
        model(x=np.ones(8))


@needs_opencl
def test_objects_may_be_numbered_from_zero_as_tinygrad_does(replay):
    def renumber(header):
        header["objects"][2]["id"] = header["kernels"][0]["args"][0] = header["outputs"][0]["buffer_id"] = "\0" * 8

    assert replay(edited(renumber))(x=np.ones((2, 4)))["outputs"].tolist() == list(range(5, 13))


@needs_opencl
def test_wrong_inputs_are_refused(replay):
    model = replay(encode(QUEUE))
    with pytest.raises(InputError, match=r"takes \['x'\], not \['y'\]"):
        model(y=np.ones((2, 4)))
    with pytest.raises(InputError, match=r"takes float32 \(2, 4\), not float64 \(4, 2\)"):
        model(x=np.ones((4, 2)))


@needs_opencl
def test_a_binary_of_another_driver_is_refused(replay):
    with pytest.raises(ReleaseError, match="export sources"):
        replay(encode(replace(QUEUE, programs={"scale": b"not for this driver" * 9})))
