"""A manifest, also one that an earlier release stored, tells which controls could not be checked."""

from dataclasses import replace
from pathlib import Path

import pytest

from modelkiln_runtime.format import manifest

STORED = Path(__file__).parents[2] / "format_1_published"


def stored(model, unit, **checks):
    record = manifest.parse((STORED / model / manifest.NAME).read_bytes(), model)
    entry = record.units[unit]
    return replace(record, units=record.units | {unit: replace(entry, checks=replace(entry.checks, **checks))})


@pytest.mark.parametrize(
    ("not_made", "controls"),
    [
        (["hardware", "step_ms", "pose"], []),
        (["parity of lane_lines", "parity of policy/the rest of outputs"], []),
        (["parity of plan", "parity of policy/plan", "parity of road_edges", "parity of lead"], ["lead", "plan"]),
        (["parity of a_new_head"], ["a_new_head"]),
        (["twin"], ["the parts that its samples leave off"]),
    ],
)
def test_only_what_steers_or_brakes_is_named(not_made, controls):
    assert (
        manifest.unchecked_controls(stored("releases/v26", "supercombo", not_made=dict.fromkeys(not_made, "")))
        == controls
    )


def test_a_plain_network_has_no_controls():
    assert not manifest.unchecked_controls(stored("cross/release/crossed", "network", not_made={"parity of plan": ""}))


def test_a_tolerance_that_loosened_the_whole_model_left_its_controls_unchecked():
    names = manifest.unchecked_controls(stored("releases/v26", "supercombo", tolerance={"atol": 0.05, "rtol": 0.03}))
    assert "plan" in names and "lane_lines" not in names
    for tolerance in ({"lead.atol": 0.05}, {"atol": 0.05, manifest.SPARES_CONTROLS: 1}):
        assert not manifest.unchecked_controls(stored("releases/v26", "supercombo", tolerance=tolerance))
