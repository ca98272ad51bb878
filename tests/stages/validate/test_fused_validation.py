"""Faults planted in the step's compile stage, which its validation must catch; and a policy on real features."""

import re
from dataclasses import replace

import numpy as np
import pytest

from stages.protocol.synthetic import Blueprint
from stages.synthetic import small
from stages.synthetic.builder import writing
from stages.synthetic.wiring import write_outputs
from tests.support.echo_releases import variant

# Added to a copy of the stage. A model chooses its fault by the name of an extra input.
PLANTED = """
import dataclasses

_sound_run, _sound_append, _sound_sample, _sound_call = run, append, sample, Runner.__call__


def run(params, context):
    global FAULT
    wiring = params.wiring.read()
    FAULT = next(name for name in wiring.inputs if name.startswith("fault_")).removeprefix("fault_")
    signature = fused_signature(wiring)
    if more := {"short": -1, "long": 1}.get(FAULT):
        queue = signature.arguments["feat_q"]
        signature.arguments["feat_q"] = dataclasses.replace(queue, shape=(queue.shape[0] + more, *queue.shape[1:]))
    compile_fused(params, context, wiring, signature)


def append(rows, row):
    if FAULT == "kept_after_wrap" and rows.ndim == 3 and rows.shape[-1] > 8:
        row = (row.reshape(rows.shape[1:]) + rows[0] / 1000).contiguous().realize()
    _sound_append(rows, row)


def sample(queue, rows):
    if queue.name == "feat_q" and FAULT in ("short", "long"):
        return rows[:: queue.stride][: -(-queue.spec.shape[0] // queue.stride)]
    sound, newer = _sound_sample(queue, rows), _sound_sample(queue, rows[1:].cat(rows[-1:]))
    if FAULT == f"{queue.source}_row_off":
        return newer
    if FAULT == "three_rows_off" and queue.name == "feat_q":
        return rows[3 :: queue.stride]
    if FAULT == "off_after_wrap" and queue.name == "feat_q":
        return (rows[0].abs().sum() > 0).where(newer, sound)
    return sound


def _call(graph, inputs):
    outputs = _sound_call(graph, inputs)
    if FAULT == "raced_state":  # as a shift in place leaves it: one row is there twice
        rows = outputs["next_state_feat_q"]
        outputs["next_state_feat_q"] = rows[1:2].cat(rows[1:]).contiguous()
    return outputs


Runner.__call__ = _call
"""
IMAGE = (1, 12, 4, 8)
SMALL_IMAGES = dict.fromkeys(("img", "big_img", "input_imgs", "big_input_imgs"), IMAGE)
SMALL_IMAGES |= {"new_img": (2, 6, 4, 8), "state_img_q": (2, 5, 6, 4, 8)}


def write_lookalike(path, blueprint):
    """An ordinary synthetic model, but that the features of all frames agree to a thousandth."""
    with writing(path, blueprint) as graph:
        vector = small.network(graph)
        if bounds := blueprint.slices.get("hidden_state"):
            gains, offsets = np.ones(vector.shape), np.zeros(vector.shape)
            gains[:, slice(*bounds)] = 1e-3
            offsets[:, slice(*bounds)] = 0.6
            vector = graph.op("Add", graph.op("Mul", vector, graph.constant(gains)), graph.constant(offsets))
        write_outputs(graph, vector)


def causes(result):
    return dict(re.findall(r"^\w+:(\S+):\w+ failed: (.*)", result.output, re.MULTILINE))


def check_faults(kiln, expected):
    kiln.own_code(kiln.folder.parent / "code")
    with (kiln.code / "stages/compile/fused.py").open("a") as stage:
        stage.write(PLANTED)
    models = {}
    for name in expected:
        family, fault = name.split(".")
        files = {}
        for component, blueprint in variant(family, **SMALL_IMAGES).items():
            files[component] = f"{name}.{component}.onnx"
            inputs = blueprint.inputs | {f"fault_{fault}": ((1, 1), "float32")}
            outputs = {key: inputs.get(key.removeprefix("next_"), port) for key, port in blueprint.outputs.items()}
            write_lookalike(kiln.folder / files[component], replace(blueprint, inputs=inputs, outputs=outputs))
        models[name] = {"onnx": files, "model_size": "16x8", "fused": True}
    result = kiln.registry(models).fail("--continue", "validate:*:step")
    assert result.failed == {f"validate:{name}:step" for name, cause in expected.items() if cause}, result.output
    for name, cause in causes(result).items():
        assert re.search(expected[name], cause), f"{name}: {cause}"


@pytest.mark.slow
def test_a_queue_that_is_a_row_off_is_caught_though_features_look_alike(kiln):
    check_faults(
        kiln,
        {
            "supercombo.none": None,
            "supercombo.short": r"history: feat_q is \(95, 1, 512\), and the model's inputs call for \(96, 1, 512\)",
            "supercombo.off_after_wrap": "history: the model gets features_buffer one frame too new",
        },
    )


@pytest.mark.slow
def test_every_other_fault_in_a_queue_or_state_is_caught(kiln):
    check_faults(
        kiln,
        {
            "split.none": None,
            "stateful.none": None,
            "split.long": r"history: feat_q is \(98, 1, 512\)",
            "split.off_after_wrap": "features_buffer one frame too new",
            "supercombo.features_row_off": "parity|history",
            "supercombo_20hz.features_row_off": "parity|history",
            "supercombo.three_rows_off": "parity|history",
            "supercombo.kept_after_wrap": "history: feat_q does not drop its oldest row and add the newest",
            "supercombo.wide_row_off": "parity",
            "supercombo.pulse_row_off": "history: the model gets desire_pulse one frame too new",
            "stateful.raced_state": "parity: state_feat_q",
        },
    )


def test_a_policy_is_validated_on_its_own_visions_features(kiln):
    """This policy is sound on features of the usual size, and overflows on those of the loud vision model."""
    outputs = {"outputs": ((1, 4), "float32")}
    with writing(
        kiln.folder / "policy.onnx", Blueprint({"features_buffer": ((1, 1, 4), "float32")}, outputs, None)
    ) as graph:
        write_outputs(graph, graph.op("Exp", graph.reshape(graph.inputs["features_buffer"], 1, 4)))
    models = {}
    for name, gain in (("tame", 0.01), ("loud", 100)):
        blueprint = Blueprint({"img": (IMAGE, "uint8")}, outputs, {"hidden_state": (0, 4)})
        with writing(kiln.folder / f"{name}.onnx", blueprint) as graph:
            pixels = graph.cast(graph.cut(graph.reshape(graph.inputs["img"], 1, -1), 1, 0, 4))
            write_outputs(graph, graph.op("Mul", pixels, graph.constant([gain])))
        models[name] = {"onnx": {"vision": f"{name}.onnx", "policy": "policy.onnx"}, "model_size": "16x8"}
    result = kiln.registry(models).fail("--continue", "validate:*:policy")
    assert result.failed == {"reference:loud:policy"}
    assert "NaN or infinite" in causes(result)["loud"]
