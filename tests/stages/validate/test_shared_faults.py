"""Faults in code that the build and its checks both use, and faults that only a car's inputs bring out."""

from types import SimpleNamespace

import numpy as np
import pytest
from tinygrad import Tensor

from modelkiln_runtime.check import drive
from modelkiln_runtime.check.consumers import Shipped
from modelkiln_runtime.check.route import Route
from modelkiln_runtime.check.warp_check import check_warp
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import camera, families
from modelkiln_runtime.format.interface import Interface, TensorSpec
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.format.signature import COMPUTE, FRAMES, fused_signature, warp_signature
from modelkiln_runtime.loading import checked_units
from modelkiln_runtime.run import arguments, frames
from modelkiln_runtime.run.history import HostQueue
from modelkiln_runtime.run.unit import Unit
from stages.compile.artifact import with_used_memory
from stages.compile.warp import monitoring_warp
from stages.export import conventions, validate
from stages.metadata import family, slices
from stages.protocol.metadata import WireFamily
from stages.protocol.params import Record
from stages.protocol.synthetic import FAMILIES
from tests.stages.metadata.test_families import read_metadata
from tests.support.echo_models import ECHO_FAMILIES

CPU = SimpleNamespace(device="CPU", warp_device="CPU")


def interface_of(name):
    blueprint = FAMILIES[name]["supercombo"]
    ports = ({key: TensorSpec(*port) for key, port in side.items()} for side in (blueprint.inputs, blueprint.outputs))
    return Interface(*ports, blueprint.slices or {})


def test_slices_that_get_each_other_s_names_are_caught(tmp_path, monkeypatch):
    decode = slices.decode
    monkeypatch.setattr(slices, "decode", lambda text: dict(zip(sorted(t := decode(text)), t.values(), strict=True)))
    with pytest.raises(KilnError, match="other `output_slices` than the file"):
        read_metadata(tmp_path / "m", "policy", FAMILIES["split"]["policy"])


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("_FULL_RATE_ROWS", 100, "the frame skip would be 4"),
        ("_hidden_state", lambda wiring, width: (5996, 6508), "hidden state"),
    ],
)
def test_a_model_that_is_wired_wrongly_is_caught(tmp_path, monkeypatch, name, value, words):
    (interface := Record(tmp_path / "interface", Interface)).write(interface_of("supercombo_20hz"))
    params = WireFamily(
        {"supercombo": interface}, (512, 256), None, {}, {}, (), Record(tmp_path / "w", families.Wiring)
    )
    monkeypatch.setattr(families, name, value)
    with pytest.raises(KilnError, match=words):
        family.run(params, None)


def test_a_wrong_stride_of_a_real_camera_is_caught(monkeypatch):
    monkeypatch.setattr(camera, "_up", lambda value, step, up=camera._up: up(value, 256 if step == 128 else step))
    with pytest.raises(KilnError, match=r"stride=1536.* openpilot lays"):
        check_warp(Unit(None, warp_signature("monitoring_warp", (1344, 760), (8, 8)), CPU), (1344, 760), (8, 8))


def test_a_warp_that_takes_a_car_s_perspective_for_none_is_caught(monkeypatch, plain_tinygrad):
    monkeypatch.setenv("CC", plain_tinygrad["CC"])
    sizes = (640, 480), (64, 32)

    def faulty(frame, tfm):
        matrix = tfm.numpy().copy()
        matrix[2, :2] *= np.abs(matrix[2, :2]).max() > 2**-15
        return monitoring_warp(*sizes, "CPU")(frame, Tensor(matrix, device="NPY"))

    with pytest.raises(KilnError, match="with perspective terms"):
        check_warp(Unit(faulty, warp_signature("monitoring_warp", *sizes), CPU), *sizes)


def test_cameras_that_change_places_in_a_convention_are_caught(monkeypatch):
    wiring = families.wire({"supercombo": interface_of("supercombo")}, (512, 256))
    warp = warp_signature("driving_warp", (1344, 760), wiring.model_size)
    with pytest.raises(KilnError, match="the road camera first"):
        validate._check_order(conventions.joined(warp, "frames", *FRAMES[::-1], place=COMPUTE))
    monkeypatch.setattr(conventions, "MATRICES", ("big_tfm", "tfm"))
    with pytest.raises(KilnError, match="the fork packs"):
        validate._check_order(conventions.with_warp(fused_signature(wiring), wiring, (1344, 760)))


@pytest.mark.parametrize("labels", [("m.pkl", "'run_model': (1928, 1208)"), ("warp_1928x1208_tinygrad.pkl", "")])
def test_a_jit_in_another_camera_s_place_is_caught(labels):
    subject = SimpleNamespace(cameras=((1928, 1208), (1344, 760)))
    validate._check_place("model", None, SimpleNamespace(camera=(1928, 1208)), subject, labels)
    with pytest.raises(KilnError, match="another camera's"):
        validate._check_place("model", None, SimpleNamespace(camera=(1344, 760)), subject, labels)


@pytest.fixture
def drive_two_laps(echoes, monkeypatch, plain_tinygrad):
    monkeypatch.setenv("CC", plain_tinygrad["CC"])
    for name, value in {"SEGMENT": 36, "_LONG_LAP": 18, "_fills_a_segment": lambda *_: True}.items():
        monkeypatch.setattr(drive, name, value)

    def drive_two_laps(name):
        with Release(echoes.release(name)) as release:
            record, route = release.manifest, Route.read(release.read("reference/drive.npz"))
            units = checked_units(release, record.units)
        wiring = families.wire(record.interfaces, record.model_size, record.frame_skip)
        return drive.drive_long(Shipped(units, wiring, record), route, is_emulated=False)

    return drive_two_laps


@pytest.mark.parametrize("name", ["dmonitoring", *ECHO_FAMILIES, *(f"{each}_fused" for each in ECHO_FAMILIES)])
def test_the_runtime_and_a_fork_drive_alike(drive_two_laps, name):
    assert drive_two_laps(name) == 36


def test_a_queue_of_the_runtime_that_slips_as_it_wraps_is_caught(drive_two_laps, monkeypatch):
    def append(self, row, sound=HostQueue.append):
        self._track = np.roll(self._track, self._end == len(self._track), 0)
        sound(self, row)

    monkeypatch.setattr(HostQueue, "append", append)
    with pytest.raises(KilnError, match="replay: after 33 frames"):
        drive_two_laps("split")


@pytest.mark.parametrize(("module", "slow", "check"), [(arguments, "action_t", "replay: "), (frames, "tfm", "warp: ")])
def test_a_runtime_that_ignores_a_slow_change_is_caught(drive_two_laps, monkeypatch, module, slow, check):
    kept = {}

    def array_of(name, value, spec, sound=arguments.array_of):
        if name != slow or name not in kept or not np.allclose(kept[name], value, rtol=0.01):
            kept[name] = sound(name, value, spec)
        return kept[name]

    monkeypatch.setattr(module, "array_of", array_of)
    with pytest.raises(KilnError, match=check):
        drive_two_laps("supercombo_fused")


def test_an_export_whose_slices_are_not_the_model_s_is_caught():
    interface = interface_of("supercombo")
    subject = SimpleNamespace(wiring=families.wire({"supercombo": interface}, (512, 256)))
    validate._check_slices("m.pkl", {"metadata": {"model": interface.metadata}}, subject)
    mixed = dict(zip(sorted(own := interface.output_slices), own.values(), strict=True))
    with pytest.raises(KilnError, match="other `output_slices`"):
        validate._check_slices("m.pkl", {"metadata": {"model": {"output_slices": mixed}}}, subject)


def test_a_cross_build_shows_a_kernel_that_reads_unwritten_memory(monkeypatch, plain_tinygrad):
    monkeypatch.setenv("CC", plain_tinygrad["CC"])
    written = Tensor(np.ones(4, np.float32), device="CPU").realize()
    with with_used_memory(SimpleNamespace(cross=True, **vars(CPU))):
        assert np.isnan((written * Tensor.empty(4, device="CPU")).numpy()).all()
        assert (written + 1).tolist() == [2] * 4
