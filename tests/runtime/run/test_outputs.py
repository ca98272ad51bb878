"""Parsing, against values worked out by hand."""

import math

import numpy as np
import pytest

from modelkiln_runtime.format.interface import Interface, TensorSpec
from modelkiln_runtime.run.outputs import OutputParser
from stages.protocol.synthetic import consecutive

LN2, LN3 = math.log(2), math.log(3)


def parse(**components):
    """Each component is a table from slice names to raw values."""
    raw = {name: np.concatenate(list(table.values()), dtype=np.float32)[None] for name, table in components.items()}
    interfaces = {
        name: Interface(
            {},
            {"outputs": TensorSpec(raw[name].shape, "float32")},
            consecutive(**{part: len(values) for part, values in table.items()}) | {"pad": (0, None)},
        )
        for name, table in components.items()
    }
    return OutputParser(interfaces)(raw)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, (6,)) for name in ("pose", "road_transform", "sim_pose", "face_descs_lhd", "face_descs_rhd")),
        ("wide_from_device_euler", (3,)),
        ("lane_lines", (4, 33, 2)),
        ("road_edges", (2, 33, 2)),
        ("plan", (33, 15)),
        ("planplus", (33, 15)),
        ("lead", (3, 6, 4)),
        ("action", (2,)),
        ("desired_curvature", (1,)),
    ],
)
def test_a_distribution_is_all_means_and_then_all_log_deviations(name, shape):
    counting = np.arange(1.0, math.prod(shape) + 1)
    parsed = parse(supercombo={name: np.r_[-counting, np.log(counting)]})
    assert {key: value.shape for key, value in parsed.items()} == {name: (1, *shape), f"{name}_stds": (1, *shape)}
    assert parsed[name].ravel().tolist() == (-counting).tolist()
    assert parsed[f"{name}_stds"].ravel() == pytest.approx(counting, rel=1e-5)


def test_a_log_deviation_is_clipped_above_at_11_and_not_below():
    assert parse(policy={"action": [0, 0, 500, -20]})["action_stds"][0] == pytest.approx([59874.14, 2.0611537e-9])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("component", "name"),
    [
        *(("vision", name) for name in ("meta", "lane_lines_prob", "lead_prob")),
        *(("dmonitoring", name) for name in ("wheel_on_right", "face_prob_lhd", "sleep_prob_rhd")),
    ],
)
def test_a_probability_is_a_sigmoid_that_never_overflows(component, name):
    parsed = parse(**{component: {name: [0, LN3, -LN3, 1000, -1000]}})
    assert parsed[name] == pytest.approx(np.array([[0.5, 0.75, 0.25, 1, 0]]))


def test_desires_are_softmaxes_over_their_last_axis():
    row = np.array([LN3, 0, 0, 0, 0, 0, 0, 0])
    parsed = parse(policy={"desire_state": row, "desire_pred": np.r_[row, row[::-1], np.full(8, 900), row * 0]})
    first = [0.3, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1]
    assert parsed["desire_state"] == pytest.approx(np.array([first]))
    assert parsed["desire_pred"] == pytest.approx(np.array([[first, first[::-1], [0.125] * 8, [0.125] * 8]]))


def test_an_old_plan_is_its_likeliest_hypothesis():
    logits = (0.1, -3, 0.2, 2.5, 2.4)
    plan = [np.r_[np.arange(495) + 1000 * index, [index * LN2] * 495, logit] for index, logit in enumerate(logits)]
    parsed = parse(supercombo={"plan": np.concatenate(plan)})
    assert parsed["plan"][0, [0, 1, 32], [0, 2, 14]].tolist() == [3000, 3017, 3494]
    assert parsed["plan_stds"] == pytest.approx(np.full((1, 33, 15), 8))


def test_each_old_lead_takes_its_own_likeliest_hypothesis():
    first = np.r_[np.arange(24), [LN2] * 24, 5, -1, 2]
    second = np.r_[np.arange(24) + 100, [LN3] * 24, 4, 0, 1]
    parsed = parse(supercombo={"lead": np.r_[first, second]})
    assert parsed["lead"].shape == (1, 3, 6, 4)
    assert parsed["lead"][0, :, 1, 2].tolist() == [6, 106, 6]
    assert parsed["lead_stds"][0, :, 5, 3] == pytest.approx([2, 3, 2])


def test_an_unknown_name_or_width_comes_back_raw_and_pad_not_at_all():
    parsed = parse(supercombo={"stop_lines_prob": [3], "pose": [1, 2], "hidden_state": [4, 5]})
    assert {name: value.tolist() for name, value in parsed.items()} == {
        "stop_lines_prob": [[3]],
        "pose": [[1, 2]],
        "hidden_state": [[4, 5]],
    }


def test_later_components_win_whatever_order_they_ran_in():
    parsed = parse(
        on_policy={"a": [4]},
        off_policy={"a": [3], "b": [3]},
        vision={"a": [1], "b": [1], "c": [1], "d": [1]},
        policy={"a": [2], "b": [2], "c": [2]},
    )
    assert {name: value.item() for name, value in parsed.items()} == {"a": 4, "b": 3, "c": 2, "d": 1}


def test_planplus_is_added_once_to_the_plan_that_wins():
    def plan(mean):
        return [mean] * 495 + [LN2] * 495

    parsed = parse(
        off_policy={"plan": plan(100), "planplus": plan(20)}, on_policy={"plan": plan(1), "planplus": plan(2)}
    )
    assert (parsed["plan"] == 3).all()
    assert (parsed["planplus"] == 2).all()
    assert parsed["plan_stds"] == pytest.approx(np.full((1, 33, 15), 2))


def test_negative_bounds_count_from_the_end_and_a_file_without_slices_is_whole():
    outputs, raw = {"outputs": TensorSpec((1, 5), "float32")}, {"supercombo": np.arange(5.0)[None]}
    sliced = OutputParser({"supercombo": Interface({}, outputs, {"hidden_state": (1, -2), "pad": (-2, None)})})(raw)
    assert sliced["hidden_state"].tolist() == [[1, 2]]
    assert OutputParser({"supercombo": Interface({}, outputs)})(raw)["outputs"].tolist() == [[0, 1, 2, 3, 4]]
