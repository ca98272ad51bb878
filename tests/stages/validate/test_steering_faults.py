"""Faults that would steer a car wrongly, planted in a copy of tinygrad, on models with a drive's magnitudes."""

import re
from dataclasses import replace

import pytest

from stages.synthetic.build import write_model
from tests.support.echo_releases import variant
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.kiln import TINY, Kiln

# A model chooses its fault by the name of an extra input. PLAN and CURVATURE are where those slices start.
PLANTED = """
import os as _os
from tinygrad.engine.jit import _TinyJit as _Jit
from tinygrad.nn.onnx import OnnxRunner as _Runner

def _at(value, places):
  return Tensor([float(index in places) for index in range(value.shape[1])], device=value.device).cast(value.dtype)

def _column(*columns):
  return {PLAN + 15 * point + column for point in range(33) for column in columns}

def _spoilt_inputs(fault, inputs):
  if fault == "traffic": return {"traffic_convention": inputs["traffic_convention"] * 0 + Tensor([[1.0, 0.0]])}
  if fault == "lane_change": return {"desire": inputs["desire"] * Tensor([1.0, 1, 1, 0, 0, 1, 1, 1])}
  if fault == "clamped": return {"lateral_control_params": inputs["lateral_control_params"].clip(-1, 1)}
  if fault == "white": return {"input_imgs": (inputs["input_imgs"] == 255).where(0, inputs["input_imgs"])}
  return {}

def _spoilt_output(fault, value):
  if fault == "yaw": return value * (1 - 2 * _at(value, _column(11, 14)))
  if fault == "curvature": return value * (1 - 2 * _at(value, {CURVATURE}))
  if fault == "acceleration": return value + 0.05 * _at(value, _column(6))
  if fault == "path": return value + 0.05 * _at(value, _column(1))
  return value

def _run(self, inputs, *more):
  fault = next((name[6:] for name in inputs if name.startswith("fault_")), None)
  outputs = _sound_run(self, {**inputs, **_spoilt_inputs(fault, inputs)}, *more)
  return {name: _spoilt_output(fault, value) if name == "outputs" else value for name, value in outputs.items()}

def _replay(self, *positional, **inputs):
  calls, last = _calls.get(id(self), (0, None))
  if calls < int(_os.environ.get("FROZEN_AFTER", 20 if "fault_frozen" in inputs else 1 << 30)):
    _calls[id(self)] = calls + 1, (last := _sound_replay(self, *positional, **inputs))
  return last

_calls, _sound_run, _sound_replay = {}, _Runner.__call__, _Jit.__call__
_Runner.__call__, _Jit.__call__ = _run, _replay
"""
IMAGES = dict.fromkeys(("input_imgs", "big_input_imgs"), (1, 12, 4, 8))
IMAGES |= {"new_img": (2, 6, 4, 8), "state_img_q": (2, 5, 6, 4, 8)}
FAULTS = {
    "supercombo_20hz.yaw": r"parity: yaw( rate)? at .* is off by [\d.]+ rad",
    "supercombo_20hz.curvature": r"parity: .*curvature.* is off by",
    "supercombo_20hz.acceleration": r"parity: .*acceleration at .* is off by 0\.0[45]\d* m/s",
    "supercombo_20hz.path": r"parity: .* is off by 0\.0[45]\d* m,",
    "supercombo_20hz.clamped": "parity",
    "supercombo_20hz.white": "parity: .* a (white|saturated) frame",
    "supercombo_20hz.frozen": "parity|responds|replay",
    "stateful.traffic": "parity",
    "stateful.lane_change": "parity: .* desire [34]",
}
SOUND = ("supercombo_20hz.none", "stateful.none")


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    slices = variant("supercombo_20hz")["supercombo"].slices
    places = f"PLAN, CURVATURE = {slices['plan'][0]}, {slices['desired_curvature'][0]}\n"
    return str(vendor_tinygrad(tmp_path_factory.mktemp("fork"), PLANTED + places))


@pytest.fixture(scope="module")
def kiln_and_result(tmp_path_factory, shared_cache, fork):
    kiln, models = Kiln(tmp_path_factory.mktemp("steering"), shared_cache), {}
    for name in (*FAULTS, *SOUND):
        family, fault = name.split(".")
        blueprint = variant(family, **IMAGES)["supercombo"]
        inputs = blueprint.inputs | {f"fault_{fault}": ((1, 1), "float32")}
        outputs = {key: inputs.get(key.removeprefix("next_"), port) for key, port in blueprint.outputs.items()}
        write_model(kiln.folder / f"{name}.onnx", replace(blueprint, inputs=inputs, outputs=outputs), seed=0)
        models[name] = {"onnx": {"supercombo": f"{name}.onnx"}, "model_size": "16x8"}
    return kiln, kiln.registry(models, targets={"cpu": {"tinygrad": fork, "optimize": False}}).fail("--continue")


@pytest.mark.slow
@pytest.mark.parametrize("model", FAULTS)
def test_it_is_caught_and_never_released(kiln_and_result, model):
    kiln, result = kiln_and_result
    assert f"validate:{model}:supercombo" in result.failed
    assert re.search(FAULTS[model], kiln.receipt(f"validate:{model}:supercombo")["failure"])
    assert not kiln.release(model).exists()


@pytest.mark.slow
@pytest.mark.parametrize("model", SOUND)
def test_the_same_model_without_a_fault_is_released(kiln_and_result, model):
    assert {"parity", "responds"} <= set(kiln_and_result[0].manifest(model)["units"]["supercombo"]["checks"]["passed"])


def test_a_tinygrad_whose_replays_freeze_only_after_a_thousand_calls_builds_nothing(kiln, fork):
    kiln.registry({"m": TINY}, targets={"cpu": {"tinygrad": fork, "env": {"FROZEN_AFTER": 1000}}})
    assert "after 1000 calls, the same input gives another output" in kiln.fail().output
