"""The parts that compile, call and check a JIT in a fork's convention."""

import io
import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from tinygrad import Tensor, TinyJit

from modelkiln_runtime.check.warp_check import newest_pictures
from modelkiln_runtime.check.warp_reference import Painter, spanning, wrong_driving_pixels
from modelkiln_runtime.check.watched import Watched
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import containers, memory
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.format.interface import TensorSpec
from modelkiln_runtime.format.signature import BUFFERS, COMPUTE, TENSOR, Argument, Convention, Signature
from modelkiln_runtime.run.unit import Unit
from stages.accelerate import sptg_check, sptg_writer
from stages.compile.convention import as_called
from stages.export.conventions import copy_size
from stages.validate.arguments import VIEWS

CPU = SimpleNamespace(device="CPU", warp_device="CPU")
VECTOR = Argument((4,), "float32", COMPUTE)
INPUTS = {"x": np.float32([1, 1, 1, 1]), "a": np.float32([1, 2, 3, 4]), "b": np.float32([5, 6, 7, 8])}


@pytest.fixture(autouse=True)
def compiler(monkeypatch, plain_tinygrad):
    monkeypatch.setenv("CC", plain_tinygrad["CC"])


def with_two_states(**choices):
    convention = Convention(successors={"a": "next_a", "b": "next_b"}, **choices)
    return Signature("step", dict.fromkeys(INPUTS, VECTOR), {"y": TensorSpec((4,), "float32")}, convention=convention)


@pytest.mark.parametrize("choices", [{"results": BUFFERS, "views": ("x",)}, {}])
def test_states_that_trade_places_are_all_read_before_any_is_written(choices):
    signature = with_two_states(**choices)
    function = as_called(signature, lambda own: {"y": own["a"] + own["x"], "a": own["b"], "b": own["a"]}, "CPU")
    unit = Unit(TinyJit(function, prune=True), signature, CPU)
    unit.write(INPUTS)
    assert [unit.run({})["y"][0] for _ in range(5)] == [2, 6, 2, 6, 2]


def test_a_jit_that_writes_a_state_early_shows_it_when_called_as_openpilot_does():
    def hasty(x, a, b, output_buffers):
        assert x.uop.base.buffer.offset
        output_buffers["next_a"].assign(x + 10).realize()
        output_buffers["y"].assign(a * 2).realize()

    outputs = Unit(hasty, with_two_states(results=BUFFERS, views=("x",)), CPU).run(INPUTS)
    assert outputs["y"].tolist() == [22] * 4  # with a buffer of its own for next_a, it would be twice `a`


@pytest.mark.parametrize(
    ("moved", "given", "message"),
    [
        ([1, 2, 3, 4, 0], [1, 0], None),
        ([0, 2, 3, 4, 0], [0, 0], "img_q does not drop its oldest row"),
        ([1, 2, 3, 4, 0], [2, 0], "img is not the oldest and the newest"),
    ],
)
def test_a_warp_s_queues_are_checked(moved, given, message):
    queue, image = Argument((5, 6, 1, 1), "uint8", COMPUTE), TensorSpec((1, 12, 1, 1), "uint8")
    arguments = {"frame": VECTOR, "img_q": queue, "big_img_q": queue}
    convention = Convention(returns=("img_q", "img", "big_img_q", "big_img"))
    rows = np.arange(30, dtype=np.uint8).reshape(queue.shape)
    results = [
        Tensor(rows[picked].reshape(spec.shape)).realize() for picked, spec in [(moved, queue), (given, image)] * 2
    ]
    signature = Signature("driving_warp", arguments, {"img": image, "big_img": image}, convention=convention)
    unit, inputs = Watched(Unit(lambda **_: results, signature, CPU)), {"img_q": rows, "big_img_q": rows}
    if message:
        with pytest.raises(KilnError, match=message):
            unit.run(inputs)
    else:
        assert np.array_equal(newest_pictures(unit.run(inputs)), rows[[0, 0]])
        unit.slots["img_q"].clear()  # as another JIT would, if it shared that memory
        with pytest.raises(KilnError, match="img_q was overwritten between two calls"):
            unit.call()


@pytest.mark.parametrize(
    ("camera", "size"), [((768, 384), (512, 256)), ((1928, 1208), (512, 256)), ((24, 12), (16, 8))]
)
def test_frames_show_a_picture_to_a_right_warp_only(camera, size):
    pictures = np.random.default_rng(0).integers(1, 256, (2, 6, size[1] // 2, size[0] // 2), np.uint8)
    for picture, matrix in zip(pictures, spanning(VIEWS, camera, size), strict=True):
        frame = Painter(matrix, picture.shape, nv12_layout(*camera)).frame(picture)[: copy_size(camera)]
        assert wrong_driving_pixels(picture, frame, matrix, nv12_layout(*camera)) == 0
        assert wrong_driving_pixels(picture, frame, matrix * [[1, 1, 1], [1, 1, 1], [0, 0, 1]], nv12_layout(*camera))


def adding():
    signature = Signature(
        "step", {"x": VECTOR}, {"y": TensorSpec((4,), "float32")}, convention=Convention(results=TENSOR)
    )
    weights = Tensor(INPUTS["b"]).realize()
    unit = Unit(TinyJit(lambda x: (x + weights).realize()), signature, CPU)
    for _ in range(2):
        unit.run(INPUTS)
    return Unit(pickle.loads(pickle.dumps(unit.jit)), signature, CPU)


def plain_data(extras, is_emulated=False):
    sptg_writer.dump({(1, 2): adding()}, extras, file := io.BytesIO(), is_emulated)
    return file.getvalue()


def test_sunnypilot_s_container_refuses_what_the_fork_would():
    data = plain_data({"slices": slice(1, 2)})
    content = containers.load(io.BytesIO(data), "sptg")
    assert (content["slices"], content[1, 2](x=Tensor(INPUTS["x"]).realize()).tolist()) == (slice(1, 2), [6, 7, 8, 9])
    for damaged, message in (
        (data[:-5], "truncated"),
        (data.replace(INPUTS["b"].tobytes(), INPUTS["a"].tobytes()), "its own check gives other outputs"),
        (plain_data({"array": INPUTS["a"]}), "which the fork refuses"),
    ):
        with pytest.raises(KilnError, match=message):
            containers.load(io.BytesIO(damaged), "sptg")


@pytest.mark.parametrize(
    ("change", "what"),
    [
        (lambda header: header["calls"][0]["args"][0].update(nbytes=4), "a call's argument"),
        (lambda header: header["calls"][0]["args"][0].update(offset=4), "a call's argument"),
        (lambda header: header["inputs"][0].update(numel=16), "a call's argument"),
        (lambda header: header["calls"][0].update(outs=[]), "a kernel's `outs`"),
        (lambda header: header["calls"][0].update(local_size=[2, 1, 1]), "a kernel's work size"),
        (lambda header: header["calls"][0]["signature"].reverse(), "a kernel's signature"),
        (lambda header: header["calls"][0].update(lib=[0, 1]), "a kernel in"),
        (lambda header: header["returns"]["tensors"][0].update(buffer=1), "a result"),
        (lambda header: header["buffers"][1].update(nbytes=4), "a buffer"),
        (lambda header: header["buffers"][1].update(init=header["buffers"][0]["init"]), "a weight"),
        (lambda header: header.update(kernels=header.pop("calls")), "the index"),
    ],
)
def test_an_sptg_file_that_the_fork_would_read_as_another_jit_is_caught(monkeypatch, change, what):
    def dumps(index, sound=json.dumps):
        index = json.loads(sound(index))
        change(index["parts"][0]["header"])
        return sound(index)

    jits = {(1, 2): adding().jit}
    sptg_check.check(io.BytesIO(plain_data({}, is_emulated=True)), jits)
    monkeypatch.setattr(sptg_writer, "json", SimpleNamespace(dumps=dumps))
    with pytest.raises(KilnError, match=f"would misread {what}"):
        sptg_check.check(io.BytesIO(plain_data({}, is_emulated=True)), jits)


def test_a_weight_from_an_sptg_file_that_the_device_spoils_is_caught(monkeypatch):
    data = plain_data({}, is_emulated=True)  # so it holds no check of its own
    containers.load(io.BytesIO(data), "sptg", reads_back=True)
    monkeypatch.setattr(memory, "write", lambda to, data, sound=memory.write: sound(to, data[::-1]))
    with pytest.raises(KilnError, match="CPU does not hold 16 bytes of weights"):
        containers.load(io.BytesIO(data), "sptg", reads_back=True)
