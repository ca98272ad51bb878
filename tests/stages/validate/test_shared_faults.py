"""Faults in code that the build and its checks both use, and faults that only a car's inputs bring out."""

import base64
import io
import pickle
import struct
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from tinygrad import Tensor
from tinygrad.device import Buffer

from modelkiln_runtime.check import drive, meanings, replay
from modelkiln_runtime.check.consumers import Shipped, main_outputs
from modelkiln_runtime.check.route import Route
from modelkiln_runtime.check.warp_check import check_warp
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import camera, containers, families, memory
from modelkiln_runtime.format.devices import Dev
from modelkiln_runtime.format.interface import Interface, TensorSpec
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.format.signature import (
    COMPUTE,
    FRAMES,
    PACKED,
    Argument,
    Signature,
    fused_signature,
    warp_signature,
)
from modelkiln_runtime.loading import checked_units
from modelkiln_runtime.run import arguments, buffers, calibration, frames, outputs
from modelkiln_runtime.run.history import HostQueue
from modelkiln_runtime.run.models import DrivingModel
from modelkiln_runtime.run.unit import Unit
from modelkiln_runtime.verify import verify
from stages.compile import held_weights
from stages.compile.artifact import with_used_memory
from stages.compile.warp import monitoring_warp
from stages.export import calls, contents, conventions, framing, generic, policy
from stages.forks.openpilot.export_thneed import ThneedExport
from stages.forks.openpilot.ring import Ring
from stages.forks.starpilot.export_starpilot import StarPilot
from stages.forks.sunnypilot import export_sunnypilot
from stages.forks.sunnypilot.export_sunnypilot import Sunnypilot
from stages.metadata import family, slices
from stages.protocol.capabilities import Capabilities
from stages.protocol.metadata import WireFamily
from stages.protocol.params import Record
from stages.protocol.synthetic import FAMILIES
from stages.reference import second_reading
from stages.reference.inputs import Inputs
from stages.release import _check_wiring
from tests.stages.metadata.test_families import read_metadata
from tests.support.echo_models import ECHO_FAMILIES
from tests.support.exporting import echo_entry
from tests.support.kiln import TINY
from tests.support.small_onnx import write_graph

pytestmark = pytest.mark.slow
CPU = SimpleNamespace(device="CPU", warp_device="CPU")


def interface_of(name, component="supercombo"):
    blueprint = FAMILIES[name][component]
    ports = ({key: TensorSpec(*port) for key, port in side.items()} for side in (blueprint.inputs, blueprint.outputs))
    return Interface(*ports, blueprint.slices or {})


def wiring_of(name):
    return families.wire({"supercombo": interface_of(name)}, (512, 256))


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
        calls.check_order(conventions.joined(warp, "frames", *FRAMES[::-1], place=COMPUTE))
    monkeypatch.setattr(conventions, "MATRICES", ("big_tfm", "tfm"))
    with pytest.raises(KilnError, match="the fork packs"):
        calls.check_order(conventions.with_warp(fused_signature(wiring), wiring, (1344, 760)))


@pytest.mark.parametrize("labels", [("m.pkl", "'run_model': (1928, 1208)"), ("warp_1928x1208_tinygrad.pkl", "")])
def test_a_jit_in_another_camera_s_place_is_caught(labels):
    subject = SimpleNamespace(cameras=((1928, 1208), (1344, 760)), wiring=families.Wiring("supercombo", {}))
    contents.check_place("model", None, SimpleNamespace(camera=(1928, 1208)), subject, labels)
    with pytest.raises(KilnError, match="another camera's"):
        contents.check_place("model", None, SimpleNamespace(camera=(1344, 760)), subject, labels)


def shipped_and_route(echoes, name):
    with Release(echoes.release(name)) as release:
        record, route = release.manifest, Route.read(release.read("reference/drive.npz"))
        units = checked_units(release, record.units)
    return Shipped(units, families.wire(record.interfaces, record.model_size, record.frame_skip), record), route


@pytest.fixture
def drive_two_laps(echoes, monkeypatch, plain_tinygrad):
    monkeypatch.setenv("CC", plain_tinygrad["CC"])
    for name, value in {"SEGMENT": 36, "_LONG_LAP": 18, "_fills_a_segment": lambda *_: True}.items():
        monkeypatch.setattr(drive, name, value)

    return lambda name: drive.drive_long(*shipped_and_route(echoes, name), is_emulated=False)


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


def test_a_runtime_that_keeps_the_caller_s_own_array_is_caught(drive_two_laps, monkeypatch):
    def step(self, *frames, sound=DrivingModel.step, **inputs):
        raw, self._last_desire = sound(self, *frames, **inputs), inputs.get("desire", np.zeros(8, "f"))
        return raw

    monkeypatch.setattr(DrivingModel, "step", step)
    with pytest.raises(KilnError, match="replay: "):
        drive_two_laps("split")


def _remembers_the_pulse(model, sound, *frames, **given):
    before, outputs = model._last_desire, sound(model, *frames, **given)
    model._last_desire = model._last_desire * (before == 0)
    return outputs


@pytest.mark.parametrize(
    "faulty",
    [
        _remembers_the_pulse,
        lambda model, sound, *frames, **given: sound(model, *frames, **{"desire": model._last_desire} | given),
        lambda model, sound, *frames, tfm, big_tfm, **given: sound(model, *frames, big_tfm, tfm, **given),
        lambda model, sound, *frames, **given: sound(
            model,
            *frames,
            **given | dict(zip(model._given, (given[name] for name in given if name in model._given), strict=True)),
        ),
    ],
    ids=["a held desire", "no desire", "the matrices' order", "the keywords' order"],
)
def test_a_step_that_mistakes_its_caller_is_caught(drive_two_laps, monkeypatch, faulty):
    sound = DrivingModel.step
    monkeypatch.setattr(DrivingModel, "step", lambda model, *frames, **given: faulty(model, sound, *frames, **given))
    with pytest.raises(KilnError, match="replay: "):
        drive_two_laps("supercombo")


def test_a_device_that_stops_reading_an_input_once_it_has_stood_still_is_caught(drive_two_laps, monkeypatch):
    seen = {}

    def call(self, tensors=None, sound=Unit.call):
        if slot := self.slots.get(PACKED):
            past = seen.setdefault(slot, [])
            is_still = len(past) > 3 and all(np.array_equal(past[-1], each) for each in past[-4:])
            past.append(past[-1] if is_still else slot.read().copy())
            slot.write(past[-1])
        return sound(self, tensors)

    monkeypatch.setattr(drive, "_STEADY", 10)
    assert drive_two_laps("split_fused") == 36
    monkeypatch.setattr(Unit, "call", call)
    with pytest.raises(KilnError, match="replay: after 18 frames"):
        drive_two_laps("split_fused")


def test_a_network_that_does_not_wait_for_the_warp_is_caught(echoes, monkeypatch, plain_tinygrad):
    monkeypatch.setenv("CC", plain_tinygrad["CC"])
    (shipped, route), is_finished = shipped_and_route(echoes, "split_fused"), []

    def call(self, tensors=None, sound=Unit.call):
        results = sound(self, tensors if is_finished else None)
        is_finished.clear()
        return results

    def wait(self, sound=Unit.wait):
        is_finished.extend([True] * self._under_way)
        sound(self)

    drive.drive(for_a_fork := replace(shipped, manifest=None), route)
    monkeypatch.setattr(buffers, "read", lambda tensor, sound=buffers.read: is_finished.append(True) or sound(tensor))
    monkeypatch.setattr(Unit, "call", call)
    monkeypatch.setattr(Unit, "wait", wait)
    with pytest.raises(KilnError, match="history: img_q"):
        drive.drive(for_a_fork, route)


def test_weights_that_change_places_after_the_compile_are_caught():
    pruned = [memory.holding("CPU", bytes(2048) + bytes([value]) * 8) for value in (1, 2)]
    noted = held_weights.noted([memory.holding("CPU", bytes(8)), *pruned])
    held_weights.check([memory.holding("CPU", memory.PATTERN), *pruned], noted)
    with pytest.raises(KilnError, match="a weight of 2,056 bytes"):
        held_weights.check(pruned[::-1], noted)


def test_a_state_or_a_desire_that_is_taken_for_the_caller_s_input_is_caught():
    second_reading.check_wiring(wiring := families.wire({"supercombo": interface_of("stateful")}, (512, 256)), None)
    for lost in ({"states": {"state_img_q": "next_state_img_q"}}, {"desire": None}):
        with pytest.raises(KilnError, match="history: "):
            second_reading.check_wiring(replace(wiring, **lost), None)


def test_an_export_that_a_fork_would_call_otherwise_than_the_drive_is_caught():
    wiring = families.wire({"supercombo": interface_of("stateful")}, (512, 256))
    subject = SimpleNamespace(wiring=wiring, behavior_version=None, properties={"supercombo": {}}, device="CPU")
    content, step = generic.content(subject), fused_signature(wiring)
    contents.check_facts(content, subject, "m.pkl")
    contents.check_specs(generic.signature(wiring), content, "m.pkl")
    with pytest.raises(KilnError, match="other `output_shapes`"):
        contents.check_facts({"output_shapes": {"outputs": (1, 2580)}}, subject, "m.pkl")
    content["output_specs"] = dict(sorted(content["output_specs"].items()))
    with pytest.raises(KilnError, match="`output_specs` in"):
        contents.check_specs(generic.signature(wiring), content, "m.pkl")
    with pytest.raises(KilnError, match="no fork has that order"):
        calls.check_packing(replace(step, packed=dict(sorted(step.packed.items()))), wiring)
    with pytest.raises(KilnError, match="by position"):
        calls.check_order(conventions.called(step, returns=("img_q", "big_img_q", "img", "big_img")))


def test_names_that_are_crossed_in_a_convention_are_caught():
    wiring = families.wire({"supercombo": interface_of("stateful")}, (512, 256))
    calls.check_names(step := generic.signature(wiring), wiring)
    crossed = dict(zip(sorted(wiring.states), wiring.states.values(), strict=True))
    with pytest.raises(KilnError, match="writes state_desire_q to next_state_img_q"):
        calls.check_names(conventions.called(step, successors=crossed), wiring)
    with pytest.raises(KilnError, match="takes the fork's traffic_convention for action_t"):
        calls.check_names(conventions.called(step, names={"action_t": "traffic_convention"}), wiring)


@pytest.mark.parametrize(("kind", "layout"), [("clamped_monitoring_warp", "generic"), ("monitoring_warp", "ring")])
def test_a_monitoring_warp_with_another_layout_s_border_is_caught(kind, layout):
    with pytest.raises(KilnError, match="fills the border otherwise"):
        calls.check_options(warp_signature(kind, (64, 48), (16, 8)), {"layout": layout})


def test_a_manifest_that_would_wire_the_model_otherwise_is_caught():
    wiring = families.wire({"supercombo": interface_of("supercombo")}, (512, 256), 2)
    _check_wiring(wiring, wiring)
    with pytest.raises(KilnError, match="another model than the one that was validated"):
        _check_wiring(replace(wiring, frame_skip=4), wiring)


def test_a_frame_skip_that_is_lost_on_its_way_from_the_registry_is_caught(kiln, tmp_path):
    stage = kiln.own_code(tmp_path / "code").code / "stages/metadata/family.py"
    stage.write_text(stage.read_text().replace("params.frame_skip", "None"))
    kiln.registry({"m": echo_entry(kiln, "split", [], frame_skip=2, cameras=[])})
    assert "another model than the one that was validated" in kiln.fail().output


def test_a_call_that_is_lost_after_a_pause_is_caught(drive_two_laps, echoes, monkeypatch):
    pauses, last = [], {}

    def call(self, *given, sound=Unit.call):
        last[self] = last[self] if pauses and self in last and pauses.pop() else sound(self, *given)
        return last[self]

    monkeypatch.setattr(replay, "time", SimpleNamespace(sleep=pauses.append))
    monkeypatch.setattr(Unit, "call", call)
    with pytest.raises(KilnError, match="replay: after 19 frames"):
        drive_two_laps("supercombo_fused")
    shipped, _ = shipped_and_route(echoes, "split")
    assert "after 100 calls" in replay.replay_problem(shipped.units["policy"], 101)


def test_an_output_that_a_fork_would_read_a_frame_late_is_caught(echoes, monkeypatch, plain_tinygrad):
    monkeypatch.setenv("CC", plain_tinygrad["CC"])
    (shipped, route), earlier = shipped_and_route(echoes, "split"), {}

    def numpy(self, sound=Tensor.numpy):
        late, earlier[id(self)] = earlier.get(id(self), now := sound(self).copy()), now
        return late

    drive.drive(for_a_fork := replace(shipped, manifest=None), route)
    monkeypatch.setattr(Tensor, "numpy", numpy)
    with pytest.raises(KilnError, match="parity: "):
        drive.drive(for_a_fork, route)


def test_an_export_whose_slices_are_not_the_model_s_is_caught():
    interface = interface_of("supercombo")
    subject = SimpleNamespace(wiring=families.wire({"supercombo": interface}, (512, 256)))
    subject.behavior_version = None
    mixed = dict(zip(sorted(own := interface.output_slices), own.values(), strict=True))
    for written in (dict, lambda table: base64.encodebytes(pickle.dumps(table)).decode()):
        contents.check_facts({"metadata": {"model": {"output_slices": written(own)}}}, subject, "m.pkl")
        with pytest.raises(KilnError, match="other `output_slices`"):
            contents.check_facts({"metadata": {"model": {"output_slices": written(mixed)}}}, subject, "m.pkl")
    with pytest.raises(KilnError, match="`frame_skip` of 1, and the model's is 4"):
        contents.check_facts({"frame_skip": 1}, subject, "m.pkl")


def test_components_that_change_places_in_an_export_are_caught():
    interfaces = {name: interface_of("multi_policy", name) for name in FAMILIES["multi_policy"]}
    subject = SimpleNamespace(wiring=families.wire(interfaces, (512, 256)), behavior_version=None)
    metadata, step = {name: each.metadata for name, each in interfaces.items()}, fused_signature(subject.wiring)
    contents.check_facts({"metadata": metadata}, subject, "m.pkl")
    with pytest.raises(KilnError, match="other `output_slices`"):
        contents.check_facts(metadata["off_policy"], subject, "driving_on_policy_metadata.pkl")
    with pytest.raises(KilnError, match="another component"):
        contents.check_place("on_policy", None, step, subject, ("driving_off_policy_tinygrad.pkl", ""))
    with pytest.raises(KilnError, match="the first result"):
        calls.check_order(conventions.called(step, returns=tuple(step.outputs)[::-1]))
    with pytest.raises(KilnError, match="not the on_policy"):
        Sunnypilot().consumer({"metadata": metadata})
    in_the_fork_s_order = {name: name for name in families.in_merge_order(interfaces)}
    named = main_outputs(subject.wiring, "model", SimpleNamespace(signature=step), in_the_fork_s_order)
    assert named == in_the_fork_s_order


def test_a_state_that_counts_is_tried_with_more_than_a_narrow_type_holds():
    arguments = {"state_frame": Argument((1,), "int32", COMPUTE)}
    counts = np.hstack([each.inputs["state_frame"] for each in Inputs(arguments, states=arguments).samples()])
    early = counts[counts <= np.finfo(np.float16).max]
    assert all((early.astype(narrow) != early).any() for narrow in (np.float16, np.int16))
    assert ((counts.astype(np.uint32) * 52429) >> 20 != counts // 20).any()  # a division whose product overflows


@pytest.mark.parametrize(
    ("family", "name", "faulty"),
    [
        ("supercombo", "_sigmoid", lambda name, values: {name: values}),
        ("supercombo_20hz", "_mixture", lambda *given, sound=outputs._mixture: sound(*given[:-1], np.abs(given[-1]))),
        ("multi_policy", "in_merge_order", list),
    ],
)
def test_a_runtime_that_parses_wrongly_is_caught(monkeypatch, family, name, faulty):
    interfaces = {component: interface_of(family, component) for component in FAMILIES[family]}
    raw = {key: np.random.default_rng(own.width).standard_normal(own.width, "f") for key, own in interfaces.items()}
    meanings.check_parsing(interfaces, raw, outputs.OutputParser(interfaces)(raw))
    monkeypatch.setattr(outputs, name, faulty)
    with pytest.raises(KilnError, match="parsing: "):
        meanings.check_parsing(interfaces, raw, outputs.OutputParser(interfaces)(raw))


def test_a_calibration_that_turns_the_wrong_way_is_caught(monkeypatch):
    meanings.check_warp_matrix()
    monkeypatch.setattr(calibration, "_turn", lambda angle, *axes, turn=calibration._turn: turn(angle, *sorted(axes)))
    with pytest.raises(KilnError, match="`warp_matrix` puts the road view elsewhere"):
        meanings.check_warp_matrix()


def test_a_build_shows_a_kernel_that_reads_unwritten_memory(monkeypatch, plain_tinygrad):
    monkeypatch.setenv("CC", plain_tinygrad["CC"])
    written = Tensor(np.ones(4, np.float32), device="CPU").realize()
    with with_used_memory(SimpleNamespace(cross=False, **vars(CPU)), Capabilities({})):
        assert np.isnan((written * Tensor.empty(4, device="CPU")).numpy()).all()
        assert (written + 1).tolist() == [2] * 4


def test_a_float_state_that_grows_is_tried_late_and_one_that_forgets_is_not():
    arguments = dict.fromkeys(("state_clock", "state_mean"), Argument((1,), "float32", COMPUTE))
    inputs = Inputs(arguments, states=arguments).with_clocks(
        lambda given: {"state_clock": given["state_clock"] + 50, "state_mean": given["state_mean"] * 127 / 128}
    )
    largest = {name: max(each.inputs[name].max() for each in inputs.samples()) for name in arguments}
    assert largest["state_clock"] > np.finfo(np.float16).max and largest["state_mean"] <= 100


def test_declared_slices_that_get_each_other_s_names_are_caught():
    declared, interface = (("plan", (0, 4)), ("lead", (4, 8))), interface_of("network", "network")
    second_reading.check_slices(None, declared, replace(interface, slices=dict(declared)))
    with pytest.raises(KilnError, match="or the registry"):
        second_reading.check_slices(None, declared, replace(interface, slices={"lead": (0, 4), "plan": (4, 8)}))


@pytest.mark.parametrize("container", ["oob", "iq", "arena"])
def test_a_layout_on_which_only_our_writer_and_reader_agree_is_caught(monkeypatch, container):
    framing.check(container)
    monkeypatch.setattr(containers, "_LENGTH", struct.Struct("<q8x"))
    with pytest.raises(KilnError, match="a fork would not find the weights"):
        framing.check(container)


@pytest.mark.parametrize(
    ("dtype", "rate", "faulty"),
    [
        ("int16", 1, lambda count: (count + 1).astype(np.float16)),
        ("uint16", 1, lambda count: np.minimum(count.astype(int) + 1, 65535)),
        ("int64", 50_000, lambda count: (count + 50_000).astype(np.int32)),
        ("int32", 50_000, lambda count: np.minimum(count.astype(int) + 50_000, 2**31 - 1)),
    ],
    ids=["through float16", "saturating", "in 32 bits", "a saturating clock"],
)
def test_a_count_that_goes_wrong_late_in_a_drive_is_caught(dtype, rate, faulty):
    arguments = {"state_count": Argument((1,), dtype, COMPUTE)}
    inputs = Inputs(arguments, states=arguments).with_clocks(lambda given: {"state_count": given["state_count"] + rate})
    counts = np.concatenate([each.inputs["state_count"] for each in inputs.samples()])
    is_wrong = faulty(counts) != counts + rate
    assert is_wrong.any() and not is_wrong[counts < 2].any()


def test_equally_wide_policies_that_change_places_are_caught():
    wiring = SimpleNamespace(interfaces=dict.fromkeys(("vision", "on_policy", "off_policy")))
    ours = SimpleNamespace(convention=None, outputs=wiring.interfaces)
    calls.check_results(ours, ours, wiring)
    with pytest.raises(KilnError, match="that of off_policy, and the JIT gives on_policy"):
        calls.check_results(ours, SimpleNamespace(outputs=("vision", "off_policy", "on_policy")), wiring)


def test_a_bundle_that_names_another_kind_of_model_is_caught():
    wiring = SimpleNamespace(interfaces=dict.fromkeys(("vision", "on_policy", "off_policy")), frame_skip=4, states={})
    subject = SimpleNamespace(wiring=wiring, behavior_version=None)
    contents.check_facts({"model_type": "vision_multi_policy"}, subject, "m.pkl")
    with pytest.raises(KilnError, match="`model_type` of vision_policy"):
        contents.check_facts({"model_type": "vision_policy"}, subject, "m.pkl")


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_timer_that_stops_is_tried_at_its_end_and_at_odd_and_even_counts(dtype):
    arguments = {"state_age": Argument((1,), dtype, COMPUTE)}
    inputs = Inputs(arguments, states=arguments).with_clocks(
        lambda given: {"state_age": np.minimum(given["state_age"] + 1, 3599)}
    )
    ages = [each.inputs["state_age"].item() for each in inputs.samples()]
    assert {age % 2 for age in ages if 2048 < age < 3598} == {0, 1} and 3598 <= max(ages) < 3610


def test_a_driving_model_s_unknown_input_is_tried_far_on_both_sides_and_a_known_one_is_not():
    samples = Inputs(dict.fromkeys(("v_ego", "action_t"), Argument((1, 1), "float32", COMPUTE))).samples()
    speeds, delays = ([each.inputs[name].item() for each in samples] for name in ("v_ego", "action_t"))
    assert min(speeds) <= -90 and max(speeds) >= 90 and max(delays) < 1


def test_an_input_of_zeros_that_never_arrives_is_caught(drive_two_laps, monkeypatch):
    def write(self, inputs, sound=Unit.write):
        sound(self, {name: each for name, each in inputs.items() if name != "desire_pulse" or each.any()})

    monkeypatch.setattr(Unit, "write", write)
    with pytest.raises(KilnError, match="what policy gives for zeros depends"):
        drive_two_laps("split")


@pytest.mark.parametrize(("is_emulated", "is_long"), [(False, True), (True, False)])
def test_a_car_s_device_idles_until_linux_would_suspend_it(echoes, monkeypatch, plain_tinygrad, is_emulated, is_long):
    monkeypatch.setenv("CC", plain_tinygrad["CC"])
    monkeypatch.setattr(Dev, "fits_a_car", True)
    monkeypatch.setattr(drive, "_fills_a_segment", lambda *_: False)
    monkeypatch.setattr(replay, "time", SimpleNamespace(sleep=(pauses := []).append))
    drive.drive_long(*shipped_and_route(echoes, "dmonitoring"), is_emulated)
    assert (max(pauses) > 5) == is_long


@pytest.mark.parametrize("container", containers.NAMES)
def test_a_weight_that_the_device_spoils_as_it_is_loaded_is_caught(monkeypatch, container):
    def spoilt(buffer):
        memory.read(buffer, allow_zero_copy=True)[-1] ^= 0x40

    def create(self, *arguments, sound=Buffer.__init__, **options):
        sound(self, *arguments, **options)
        if memory.content_among(arguments) is not None:
            spoilt(self)

    containers.dump([memory.holding("CPU", memory.PATTERN)], file := io.BytesIO(), container)
    (loaded,) = containers.load(io.BytesIO(file.getvalue()), container, reads_back=True)
    assert bytes(memory.read(loaded)) == memory.PATTERN
    monkeypatch.setattr(Buffer, "__init__", create)
    if container == "arena":
        monkeypatch.setattr(memory, "write", lambda to, data, sound=memory.write: sound(to, data) or spoilt(to))
    with pytest.raises(KilnError, match="CPU does not hold 1,020 bytes of weights"):
        containers.load(io.BytesIO(file.getvalue()), container, reads_back=True)


def test_a_bundle_that_drops_the_model_s_behavior_version_is_caught():
    subject = SimpleNamespace(wiring=wiring_of("supercombo"), behavior_version="v15")
    facts, required = {"model_type": "supercombo", "frame_skip": subject.wiring.frame_skip}, StarPilot.required_facts
    contents.check_facts(facts | {"behavior_version": "v15"}, subject, "m.pkl", required=required)
    with pytest.raises(KilnError, match="a `behavior_version` of None, and the model's is v15"):
        contents.check_facts(facts, subject, "m.pkl", required=required)


def test_sunnypilot_s_inputs_that_are_packed_in_another_order_than_the_file_s_are_caught(monkeypatch):
    subject, export = SimpleNamespace(wiring=wiring_of("supercombo"), cameras=()), Sunnypilot()
    (described,) = export.files(subject).values()
    calls.check_call(export.signature(subject), export.consumer(described.content))
    monkeypatch.setattr(export_sunnypilot, "_passed", lambda wiring: list(wiring.given)[::-1])
    with pytest.raises(KilnError, match="consumer: the fork packs"):
        calls.check_call(export.signature(subject), export.consumer(described.content))


def test_a_thneed_file_for_openpilot_that_is_not_the_validated_one_is_caught(tmp_path):
    (tmp_path / "{model}_supercombo.thneed").write_bytes(b"one")
    (tmp_path / "supercombo.thneed").write_bytes(b"two")
    with pytest.raises(KilnError, match="is not the file that is validated"):
        ThneedExport().validate(None, SimpleNamespace(wiring=wiring_of("supercombo")), tmp_path)


def test_an_upload_that_misses_a_change_of_one_value_is_caught(drive_two_laps, monkeypatch):
    def write(self, inputs, sound=Unit.write):
        if PACKED in inputs:
            if (ends := inputs[PACKED].ravel()[[0, -1]].tobytes()) == last.get(self):
                inputs = {name: each for name, each in inputs.items() if name != PACKED}
            last[self] = ends
        sound(self, inputs)

    last = {}
    monkeypatch.setattr(Unit, "write", write)
    with pytest.raises(KilnError, match="what step gives for a change of one value"):
        drive_two_laps("supercombo_fused")


def test_a_call_from_another_thread_that_is_lost_is_caught(drive_two_laps, monkeypatch):
    def call(self, *given, sound=Unit.call):
        last[self] = sound(self, *given) if threading.current_thread() is caller else last[self]
        return last[self]

    last, caller = {}, threading.current_thread()
    monkeypatch.setattr(Unit, "call", call)
    with pytest.raises(KilnError, match="when another thread calls it"):
        drive_two_laps("split")


def test_inputs_that_are_listed_in_another_order_than_the_file_s_are_caught():
    interface = interface_of("supercombo")
    second_reading.check_order([*interface.inputs, "a weight"], interface)
    with pytest.raises(KilnError, match="another order than the file"):
        second_reading.check_order(sorted(interface.inputs), interface)


def with_an_edit(kiln, file, old, new):
    kiln.own_code(code := kiln.folder.parent / "code")
    text = (code / file).read_text()
    assert old in text
    (code / file).write_text(text.replace(old, new))
    return kiln


def test_an_export_that_was_told_another_behavior_version_is_caught(kiln):
    entry = echo_entry(kiln, "supercombo", ["starpilot"], cameras=["64x48"], behavior_version="v15")
    with_an_edit(kiln, "stages/export/fit.py", "=params.behavior_version", "=None").registry({"m": entry})
    assert "another `behavior_version` than the model's" in kiln.fail().output


SWAP = "list(map(Path.write_bytes, staged, [each.read_bytes() for each in staged[1::-1]]))"


@pytest.mark.parametrize(
    "edit",
    [("_swap_in([*staged", f"{SWAP}; _swap_in([*staged"), ("{number + 1:02}of", "{count - number:02}of")],
    ids=["as they are written", "for our reader too"],
)
def test_chunks_that_get_each_other_s_names_are_caught(kiln, edit):
    graph = "g (float[1,1024] x) => (float[1,768] y) { y = MatMul(x, w) }"
    write_graph(kiln.folder / "m.onnx", graph, {"w": np.random.default_rng(0).normal(size=(1024, 768)).astype("f")})
    with_an_edit(kiln, "modelkiln_runtime/format/parts.py", *edit)
    kiln.registry({"m": {"onnx": "m.onnx", "split": {"limit_mib": 1, "part_mib": 1, "scheme": "chunks"}}})
    assert "do not join to the manifest's sha256" in kiln.fail().output


def test_an_export_without_its_drive_must_still_get_its_inputs(kiln, monkeypatch, plain_tinygrad):
    def write(self, inputs, sound=Unit.write):
        sound(self, {name: each for name, each in inputs.items() if name != PACKED or each.any()})

    monkeypatch.setenv("CC", plain_tinygrad["CC"])
    kiln.registry({"m": echo_entry(kiln, "supercombo", ["starpilot"], cameras=["64x48"])}).run()
    assert not verify(alone := kiln.release("m") / "starpilot/m.starpilot.manifest.json").problems
    monkeypatch.setattr(Unit, "write", write)
    assert "for zeros depends on the inputs before" in verify(alone).problems[0]


def test_an_arena_whose_offsets_count_values_is_caught(monkeypatch):
    def in_values(buffer, offset, sound=memory.view_arguments):
        return sound(buffer, offset // buffer.dtype.itemsize)

    framing.check("arena")
    monkeypatch.setattr(memory, "view_arguments", in_values)
    with pytest.raises(KilnError, match="would not find the weights"):
        framing.check("arena")


def test_a_picture_that_is_not_uploaded_since_its_ends_are_unchanged_is_caught():
    def run(inputs):
        if not held or not np.array_equal(held["img"][[0, -1]], inputs["img"][[0, -1]]):
            held.update(inputs)
        return dict(held)

    held, signature = {}, Signature("network", {"img": Argument((64,), "uint8", COMPUTE)}, {})
    replay.check_inputs_arrive("vision", SimpleNamespace(signature=signature, run=dict))
    with pytest.raises(KilnError, match="what vision gives for a change within img"):
        replay.check_inputs_arrive("vision", SimpleNamespace(signature=signature, run=run))


def test_verify_calls_a_plain_network_with_more_than_its_selftest(kiln, monkeypatch, plain_tinygrad):
    def write(self, inputs, sound=Unit.write):
        sound(self, {name: seen.setdefault(self.slots[name].tensor.uop, each) for name, each in inputs.items()})

    seen = {}
    monkeypatch.setenv("CC", plain_tinygrad["CC"])
    kiln.registry({"m": TINY}).run()
    monkeypatch.setattr(Unit, "write", write)
    assert "the same input gives another output" in verify(kiln.release("m")).problems[0]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_ring_that_ignores_in_place_is_caught(in_place):
    subject = SimpleNamespace(wiring=wiring_of("supercombo"))
    warp = Ring("ring", None, None, in_place, False).warp_signature(subject, (1344, 760))
    calls.check_options(warp, {"in_place": in_place})
    with pytest.raises(KilnError, match="must return its queues"):
        calls.check_options(warp, {"in_place": not in_place})


def test_a_packing_that_begins_with_the_last_features_is_caught():
    step = policy.signature(wiring := wiring_of("supercombo"), policy.STOCK_GIVEN)
    calls.check_packing(step, wiring)
    with pytest.raises(KilnError, match="no fork has that order"):
        calls.check_packing(replace(step, packed=dict(sorted(step.packed.items(), key=lambda x: -x[1]))), wiring)
