"""What each family's networks are given over 120 numbered frames, told by models that echo their inputs."""

import numpy as np
import pytest

from modelkiln_runtime import InputError, load
from modelkiln_runtime.run import models as runtime_models
from tests.support.echo_models import OVERFLOWS
from tests.support.echo_releases import EYE, WIDE_OFFSET, drive, echo_entries, numbered, variant

FRAMES = 120
# The caller holds a desire for some frames. It is a pulse only where it rises, and desire 0 never is.
HELD = {10: 3, 11: 3, 12: 3, 20: 0, 50: 5, 51: 6, 52: 6, 117: 2, 118: 2, 119: 2, 120: 2}
PULSES = {10: 3, 50: 5, 51: 6, 117: 2}
OWN = ("traffic_convention", "action_t", "lateral_control_params", "prev_desired_curv")
OWN += ("nav_features", "nav_instructions")


def frames(*ages, offset=0):
    return lambda now: [now - age + offset if now > age else 0 for age in ages]


def wide(*ages):
    return frames(*ages, offset=WIDE_OFFSET)


def pulses(rows, frames_per_row=1, newest_age=0):
    def expected(now):
        history = np.zeros((rows, 8))
        for frame, desire in PULSES.items():
            if 0 <= (row := (now - newest_age - frame) // frames_per_row) < rows:
                history[-1 - row, desire] = 1
        return history.ravel().tolist()

    return expected


def recurrent_state(now):
    return [(now - 1) * factor for factor in (1, 2, 3, 4)]


EVERY_FOURTH = {"img": frames(4, 0), "big_img": wide(4, 0), "desire_pulse": pulses(25, 4)}
EVERY_FRAME = {"input_imgs": frames(1, 0), "big_input_imgs": wide(1, 0)}
SPLIT = EVERY_FOURTH | {"features_buffer": frames(*range(96, -1, -4))}
FAMILY_ECHOES = {
    "split": SPLIT,
    "multi_policy": SPLIT,
    "supercombo": EVERY_FOURTH | {"features_buffer": frames(*range(96, 3, -4))},
    "supercombo_20hz": EVERY_FRAME | {"desire": pulses(100), "features_buffer": frames(*range(99, 0, -1))},
    "recurrent": EVERY_FRAME | {"desire": pulses(1), "initial_state": recurrent_state},
    "stateful": {
        "new_img": lambda now: [now, now + WIDE_OFFSET],
        "desire": pulses(1),
        "state_img_q": lambda now: frames(5, 4, 3, 2, 1)(now) + wide(5, 4, 3, 2, 1)(now),
        "state_desire_q": pulses(132, newest_age=1),
        "state_feat_q": frames(*range(128, 0, -1)),
    },
}
RARER_SHAPES = {
    "split_20hz": (
        variant("split", desire_pulse=(1, 100, 8), features_buffer=(1, 100, 32, 16)),
        {"img": frames(1, 0), "big_img": wide(1, 0), "desire_pulse": pulses(100)}
        | {"features_buffer": frames(*range(99, -1, -1))},
    ),
    "big_supercombo": (
        variant("supercombo", desire_pulse=(1, 33, 8), features_buffer=(1, 32, 32, 512)),
        EVERY_FOURTH | {"desire_pulse": pulses(33, 4), "features_buffer": frames(*range(128, 3, -4))},
    ),
    "featureless": (variant("supercombo", features_buffer=None), EVERY_FOURTH),
    "one_camera": (
        variant("recurrent", big_input_imgs=None),
        {"input_imgs": frames(1, 0), "desire": pulses(1), "initial_state": recurrent_state},
    ),
}
fused_or_not = pytest.mark.parametrize("suffix", ["", "_fused"])


def advance(model, now):
    own = {
        name: np.arange(np.prod(shape)).reshape(shape) + now * (1 + OWN.index(name))
        for name, shape in model.input_shapes.items()
        if name in OWN
    }
    return own, drive(model, now, desire=np.eye(8)[HELD[now]] if now in HELD else None, **own)


def check_drive(model, echoes, count=FRAMES, before_each=lambda now: None):
    for now in range(1, count + 1):
        before_each(now)
        own, outputs = advance(model, now)
        expected = {name: echo(now) for name, echo in echoes.items()}
        expected |= {name: value.ravel().tolist() for name, value in own.items()}
        assert expected.keys() == model.input_shapes.keys()
        for name, values in outputs.items():
            if "echo_" in name:
                assert values.tolist() == [expected[name.partition("echo_")[2]]], f"{name} at frame {now}"
        assert {f"echo_{name}" for name in expected} <= outputs.keys()
    return outputs


@fused_or_not
@pytest.mark.parametrize("family", FAMILY_ECHOES)
def test_every_family_gets_its_history_and_starts_afresh_after_a_reset(echoes, family, suffix):
    model = load(echoes.release(family + suffix))
    assert model.family == family.removesuffix("_20hz")
    check_drive(model, FAMILY_ECHOES[family])
    model.reset()
    check_drive(model, FAMILY_ECHOES[family], count=12)


@fused_or_not
def test_the_last_frame_of_a_drive_in_plain_numbers(echoes, suffix):
    outputs = check_drive(load(echoes.release("supercombo" + suffix)), FAMILY_ECHOES["supercombo"])
    assert outputs["echo_img"].tolist() == [[116, 120]]
    assert outputs["echo_big_img"].tolist() == [[241, 245]]
    assert outputs["echo_features_buffer"].tolist() == [
        [24, 28, 32, 36, 40, 44, 48, 52, 56, 60, 64, 68, 72, 76, 80, 84, 88, 92, 96, 100, 104, 108, 112, 116]
    ]
    assert np.argwhere(outputs["echo_desire_pulse"].reshape(25, 8)).tolist() == [[7, 5], [7, 6], [24, 2]]


@fused_or_not
def test_a_desire_held_through_a_reset_is_a_new_pulse(echoes, suffix):
    model = load(echoes.release("recurrent" + suffix), zeros=["traffic_convention"])
    seen = [drive(model, 1, desire=np.eye(8)[4])["echo_desire"][0, 4] for _ in range(2)]
    model.reset()
    assert [*seen, drive(model, 1, desire=np.eye(8)[4])["echo_desire"][0, 4]] == [1, 0, 1]


def test_a_desire_must_rise_by_more_than_099(echoes):
    model = load(echoes.release("recurrent"), zeros=["traffic_convention"])
    seen = [drive(model, 1, desire=np.eye(8)[4] * level)["echo_desire"][0, 4] for level in (0.5, 1, 0, 1)]
    assert seen == [0, 0, 0, 1]


def overflowing(model):
    own = {name: np.zeros(shape) for name, shape in model.input_shapes.items() if name in OWN}

    def overflow(now):
        for _ in range(2 * (now in (1, 10, 11, 16, 110))):
            with pytest.raises(InputError, match=r"overflows on this step's inputs.* history is as it was"):
                drive(model, 251 - WIDE_OFFSET, desire=np.eye(8)[3], **own | {"traffic_convention": [OVERFLOWS, 0]})

    return overflow


@fused_or_not
@pytest.mark.parametrize("family", FAMILY_ECHOES)
def test_a_step_that_overflows_is_refused_and_leaves_the_history_as_it_was(echoes, family, suffix):
    model = load(echoes.release(family + suffix))
    check_drive(model, FAMILY_ECHOES[family], before_each=overflowing(model))


def test_a_fused_stateful_model_that_overflows_unforeseen_starts_afresh(echoes, monkeypatch):
    monkeypatch.setattr(runtime_models, "_ORDINARY", np.inf)
    model = load(echoes.release("stateful_fused"))
    own = advance(model, 1)[0]
    with pytest.raises(InputError, match="its history was cleared"):
        drive(model, 2, **own | {"traffic_convention": [OVERFLOWS, 0]})
    check_drive(model, FAMILY_ECHOES["stateful"], count=12)


@pytest.mark.slow
def test_the_rarer_history_shapes(kiln):
    models = echo_entries(kiln, {name: family for name, (family, _) in RARER_SHAPES.items()})
    kiln.registry(models).run()
    for name in models:
        check_drive(load(kiln.release(name)), RARER_SHAPES[name.removesuffix("_fused")][1])
    lone = load(kiln.release("one_camera_fused"), zeros=["traffic_convention"])
    assert lone.step(numbered(7), None, EYE, None)["echo_input_imgs"].tolist() == [[0, 7]]
    assert lone.warp(numbered(7), None, EYE, None).shape == (1, 6, 4, 8)


@pytest.mark.slow
def test_a_declared_frame_skip_wins_over_the_derived_one(kiln):
    models = echo_entries(kiln, {"split": variant("split")})
    kiln.registry({name: entry | {"frame_skip": 2} for name, entry in models.items()}).run()
    expected = {"img": frames(2, 0), "big_img": wide(2, 0), "desire_pulse": pulses(25, 2)}
    for name in models:
        check_drive(load(kiln.release(name)), expected | {"features_buffer": frames(*range(48, -1, -2))})
