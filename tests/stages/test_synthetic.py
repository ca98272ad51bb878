"""Synthetic models, as onnxruntime sees them."""

import base64
import json
import math
import pickle
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import Interface, TensorSpec
from modelkiln_runtime.run.outputs import OutputParser
from stages.protocol.fetch import Synthesize
from stages.protocol.messages import Context
from stages.protocol.params import File
from stages.protocol.synthetic import FAMILIES, Blueprint
from stages.synthetic import build, magnitudes
from tests.support.echo_models import ECHO_FAMILIES, echo_blueprint, write_echo_models

every_blueprint = pytest.mark.parametrize(
    "blueprint",
    [pytest.param(plan, id=f"{family}-{name}") for family, parts in FAMILIES.items() for name, plan in parts.items()],
)
SPLIT = FAMILIES["split"]
UNIT_FEATURES = 512**-0.5  # the size of each value of a full-size model's features
ABOVE_ROUNDING = 0.005  # float16 has steps of 0.001 near 1


@pytest.fixture
def write(tmp_path):
    def written(blueprint, seed=1, size="small"):
        build.write_model(tmp_path / "model.onnx", blueprint, seed, size)
        return onnx.load(tmp_path / "model.onnx")

    return written


def runner(model):
    for node in model.graph.node:
        if node.op_type == "Contiguous":
            node.op_type, node.domain = "Identity", ""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in model.graph.output]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def draw(blueprint, seed=0, features=0.7):
    rng = np.random.default_rng(seed)

    def values(name, shape):
        if "img" in name:
            return rng.integers(0, 256, shape, np.uint8)
        if "desire" in name and "desired" not in name:
            return rng.random(shape) < 0.02
        return rng.normal(0, features if "feat" in name else 0.7, shape) * magnitudes.of_input(name, shape[-1])

    return {name: values(name, shape).astype(dtype) for name, (shape, dtype) in blueprint.inputs.items()}


def zeros(blueprint):
    return {name: np.zeros(shape, dtype) for name, (shape, dtype) in blueprint.inputs.items()}


def part(blueprint, outputs, name):
    return outputs["outputs"][0, slice(*blueprint.slices[name])].astype(np.float32)


def standardised(blueprint, outputs):
    """Without the values whose spread float16 cannot resolve."""
    sizes = magnitudes.of_outputs(blueprint)
    fine = sizes.spreads > np.maximum(1e-4, np.abs(sizes.means) / 4)
    return (outputs["outputs"][:, fine] - sizes.means[fine]) / sizes.spreads[fine]


def ports(declared):
    types = {port.name: port.type.tensor_type for port in declared}
    return [
        (name, (tuple(dim.dim_value for dim in kind.shape.dim), onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)))
        for name, kind in types.items()
    ]


def check_interface(model, blueprint):
    onnx.checker.check_model(model, full_check=True)
    assert ports(model.graph.input) == list(blueprint.inputs.items())
    assert ports(model.graph.output) == list(blueprint.outputs.items())
    properties = {entry.key: entry.value for entry in model.metadata_props}
    if blueprint.slices is not None:
        slices = pickle.loads(base64.b64decode(properties.pop("output_slices")))
        assert {name: (cut.start, cut.stop) for name, cut in slices.items()} == blueprint.slices
    assert properties == {"model_checkpoint": "synthetic", "modelkiln_synthetic": "1"}
    assert any(node.op_type == "Contiguous" for node in model.graph.node) == blueprint.contiguous


def check_pose(blueprint, outputs):
    for name in blueprint.slices.keys() & {"pose", "road_transform", "wide_from_device_euler"}:
        means, log_deviations = np.split(part(blueprint, outputs, name), 2)
        assert np.linalg.norm(means) < 35
        assert np.linalg.norm(np.exp(log_deviations)) < 100
        assert np.exp(log_deviations).min() > 1e-5


@pytest.fixture
def real_blueprints(data):
    def side(entry, which):
        return {
            name: (tuple(shape), entry[f"{which}_dtypes"][name]) for name, shape in entry[f"{which}_shapes"].items()
        }

    return [
        Blueprint(
            side(entry, "input"),
            side(entry, "output"),
            {name: tuple(bounds[:2]) for name, bounds in (entry["output_slices"] or {}).items()} or None,
            entry["opsets"]["ai.onnx"],
        )
        for entry in json.loads((data / "interfaces.json").read_bytes())
    ]


@every_blueprint
def test_a_file_declares_its_interface_and_that_it_is_synthetic(write, blueprint):
    check_interface(write(blueprint), blueprint)


def test_every_real_interface_gives_a_model_that_runs(write, real_blueprints):
    for blueprint in real_blueprints:
        model = write(blueprint)
        check_interface(model, blueprint)
        assert 0.1 < np.abs(standardised(blueprint, runner(model)(draw(blueprint)))).max() < 6


def test_the_current_families_have_interfaces_that_openpilot_shipped(real_blueprints):
    real = [(blueprint.inputs, blueprint.outputs, blueprint.slices) for blueprint in real_blueprints]
    for family in ("split", "supercombo", "recurrent", "dmonitoring"):
        for blueprint in FAMILIES[family].values():
            assert (blueprint.inputs, blueprint.outputs, blueprint.slices) in real


@pytest.mark.slow
@every_blueprint
def test_every_input_row_and_image_channel_moves_the_output_in_its_own_way(write, blueprint):
    run, inputs = runner(write(blueprint)), draw(blueprint)
    seen = [standardised(blueprint, run(inputs))]
    for name, array in inputs.items():
        row_size = math.prod(array.shape[-2:]) if "img" in name else array.shape[-1]
        for row in array.reshape(-1, row_size):
            original = row.copy()
            row[:] = 255 - row if "img" in name else row + magnitudes.of_input(name, row_size)
            output = standardised(blueprint, run(inputs))
            row[:] = original
            assert np.abs(np.concatenate(seen) - output).max(axis=1).min() > ABOVE_ROUNDING, name
            seen.append(output)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("family", ["split", "multi_policy", "supercombo", "supercombo_20hz", "stateful"])
def test_odometry_is_sane_when_all_inputs_are_zero(write, family, seed):
    blueprint = next(iter(FAMILIES[family].values()))
    check_pose(blueprint, runner(write(blueprint, seed))(zeros(blueprint)))


def test_fed_back_features_follow_the_image_and_forget_a_disturbance(write):
    blueprint = FAMILIES["supercombo"]["supercombo"]
    run, scenes = runner(write(blueprint)), [draw(blueprint, seed) for seed in range(7)]
    endings = []
    for history in (zeros(blueprint)["features_buffer"], scenes[0]["features_buffer"]):
        for frame in range(150):
            newest = part(blueprint, run(scenes[frame % 7] | {"features_buffer": history}), "hidden_state")
            history = np.concatenate([history[:, 1:], newest[None, None]], axis=1, dtype=np.float16)
        endings.append(history[0].astype(np.float32))
    assert np.abs(endings[0] - endings[1]).max() < 2 * ABOVE_ROUNDING
    assert 0.3 < endings[0].std(axis=0).mean() < 2


def test_a_stateful_model_shifts_its_queues(write):
    blueprint = FAMILIES["stateful"]["supercombo"]
    inputs = draw(blueprint) | {"desire": np.eye(8, dtype=np.float32)[3]}
    outputs = runner(write(blueprint))(inputs)
    assert np.array_equal(outputs["next_state_img_q"][:, :-1], inputs["state_img_q"][:, 1:])
    assert np.array_equal(outputs["next_state_img_q"][:, -1], inputs["new_img"])
    for state in ("state_desire_q", "state_feat_q"):
        assert np.array_equal(outputs[f"next_{state}"][:-1], inputs[state][1:])
    assert np.array_equal(outputs["next_state_desire_q"][-1, 0], inputs["desire"])
    hidden_state = part(blueprint, outputs, "hidden_state")
    assert np.array_equal(outputs["next_state_feat_q"][-1, 0].astype(np.float16), hidden_state)


@pytest.mark.parametrize("size", ["small", "full"])
def test_a_seed_fixes_the_weights_and_changes_nothing_else(write, size):
    first, again, other = (write(SPLIT["policy"], seed, size) for seed in (1, 1, 2))
    assert first == again
    assert first != other
    for weight in (*first.graph.initializer, *other.graph.initializer):
        if weight.dims and weight.data_type == onnx.TensorProto.FLOAT16:
            weight.ClearField("raw_data")
    assert first == other


@pytest.mark.parametrize(("seed", "size", "cause"), [(-1, "small", "seed"), (1, "large", "small, full, huge")])
def test_a_bad_seed_or_size_is_named(write, seed, size, cause):
    with pytest.raises(KilnError, match=cause):
        write(SPLIT["policy"], seed, size)


def test_the_stage_leaves_one_file_in_its_folder(write, tmp_path):
    folder = tmp_path / "onnx"
    build.run(Synthesize(File(folder), "split", "policy", 3, "small"), Context({}, tmp_path, tmp_path))
    assert [path.name for path in folder.iterdir()] == ["model.onnx"]
    assert onnx.load(folder / "model.onnx") == write(SPLIT["policy"], seed=3)


def test_full_size_vision_has_the_bulk_and_the_layers_of_a_real_one(write):
    blueprint = SPLIT["vision"]
    model = write(blueprint, size="full")
    check_interface(model, blueprint)
    assert 35e6 < model.ByteSize() < 46e6
    graph = onnx.shape_inference.infer_shapes(model).graph
    shapes = {name: shape for name, (shape, _) in ports(graph.value_info)} | {w.name: w.dims for w in graph.initializer}
    convolutions = [(shapes[node.input[1]], shapes[node.output[0]]) for node in graph.node if node.op_type == "Conv"]
    assert Counter(weights[-1] for weights, _ in convolutions) == {1: 30, 3: 15, 7: 15}
    assert 1.5e9 < sum(2 * math.prod(weights[1:]) * math.prod(result) for weights, result in convolutions) < 2.5e9
    run = runner(model)
    check_pose(blueprint, run(zeros(blueprint)))
    first, second = (part(blueprint, run(draw(blueprint, seed)), "hidden_state") for seed in (1, 2))
    assert np.linalg.norm(first) == pytest.approx(1, abs=0.01)
    assert np.linalg.norm(first - second) > 0.3


def test_the_full_size_policy_has_the_bulk_of_a_real_one_and_reads_the_last_nine_rows(write):
    blueprint = SPLIT["policy"]
    model, inputs = write(blueprint, size="full"), draw(blueprint, features=UNIT_FEATURES)
    assert 12e6 < model.ByteSize() < 15e6
    run, moved = runner(model), []
    for row in inputs["features_buffer"][0]:
        before = standardised(blueprint, run(inputs))
        row *= -1
        moved.append(np.abs(standardised(blueprint, run(inputs)) - before).max() > ABOVE_ROUNDING)
    assert moved == [False] * 16 + [True] * 9


def test_full_size_models_use_the_operators_of_real_ones(write):
    used = {
        node.op_type
        for family in ("supercombo", "supercombo_20hz")
        for node in write(FAMILIES[family]["supercombo"], size="full").graph.node
    }
    assert used >= {"Gather", "GatherND", "Where", "Sigmoid", "Tanh", "Elu", "ReduceMean", "ReduceL2", "Pow", "Clip"}
    assert used >= {"Expand", "Split", "Gelu", "LayerNormalization", "Softmax"}


@pytest.mark.parametrize("family", ["supercombo", "supercombo_20hz"])
def test_outputs_have_the_magnitudes_of_a_drive(write, family):
    blueprint = FAMILIES[family]["supercombo"]
    run, specs = runner(write(blueprint)), {"outputs": TensorSpec(*blueprint.outputs["outputs"])}
    parse = OutputParser({"supercombo": Interface({}, specs, blueprint.slices)})
    frames = [parse({"supercombo": run(draw(blueprint, seed))["outputs"].astype(float)}) for seed in range(20)]
    plan, lanes, lead, pose, stds = (
        np.concatenate([frame[name] for frame in frames])
        for name in ("plan", "lane_lines", "lead", "pose", "plan_stds")
    )
    assert plan[:, -1, 0].mean() == pytest.approx(250, rel=0.15)
    assert plan[..., 3].mean() == pytest.approx(25, rel=0.05)
    assert plan[..., 14].std() == pytest.approx(0.005, rel=0.5)
    assert np.median(stds[..., 14]) == pytest.approx(0.005, rel=0.5)
    assert lanes.mean(axis=(0, 2))[:, 0] == pytest.approx([-5.4, -1.8, 1.8, 5.4], abs=0.2)
    assert lead[..., 0].mean() == pytest.approx(60, rel=0.1)
    assert np.abs(pose[:, 3:]).max() < 0.02


@pytest.mark.slow
@every_blueprint
def test_every_family_runs_at_full_size(write, blueprint):
    model = write(blueprint, size="full")
    check_interface(model, blueprint)
    assert 0.2 < standardised(blueprint, runner(model)(draw(blueprint, features=UNIT_FEATURES))).std() < 2


@pytest.mark.slow
def test_the_huge_supercombo_is_one_valid_file(tmp_path):
    path = tmp_path / "huge.onnx"
    build.write_model(path, FAMILIES["supercombo"]["supercombo"], 1, "huge")
    assert 1.75e9 < path.stat().st_size < 1.85e9
    onnx.checker.check_model(path)
    path.unlink()


@pytest.mark.parametrize("family", ECHO_FAMILIES)
def test_echo_models_repeat_their_inputs(tmp_path, family):
    for component, path in write_echo_models(tmp_path, family).items():
        blueprint, model = echo_blueprint(family, component), onnx.load(path)
        check_interface(model, blueprint)
        inputs = draw(blueprint)
        outputs = runner(model)(inputs)
        for name, given in inputs.items():
            if "img" in name:
                given = given.reshape(-1, 6, 4, 8)[:, 0, 0, 0]
            elif "feat" in name and given.ndim == 3:
                given = given[..., 0]
            echo = part(blueprint, outputs, f"off_echo_{name}" if component == "off_policy" else f"echo_{name}")
            assert np.array_equal(echo, given.ravel())
            if name in ("img", "input_imgs", "new_img"):
                newest = echo[0 if name == "new_img" else 1]
                assert np.array_equal(part(blueprint, outputs, "hidden_state"), newest * np.arange(1, 5))
