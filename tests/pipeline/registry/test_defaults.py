"""The registry's `defaults`, and `catalog.extra`."""

import pickle

import pytest
from onnx import TensorProto, helper, save

from modelkiln_runtime.errors import KilnError
from pipeline.registry.load import load

DEFAULTS = {
    "exports": [{"starpilot": {"container": "oob"}}, "dmonitoring"],
    "exports_only": True,
    "fused": True,
    "footage": "drive",
    "model_size": "256x128",
    "limits": {"kernels": 9, "step_ms": 50},
    "catalog": {"series": "all", "extra": {"environment": "release", "rank": 1}},
}


def models_of(kiln, models, **settings):
    return load(kiln.registry(models, **{"defaults": DEFAULTS, "cameras": ["1344x760"]} | settings).folder).models


def test_a_default_goes_only_to_the_models_that_it_fits(kiln):
    found = models_of(kiln, {name: {"onnx": {"synthetic": name}} for name in ("split", "dmonitoring", "network")})
    assert {
        name: ([*each.exports], each.entry.exports_only, each.entry.fused, bool(each.footage), each.model_size[0])
        for name, each in found.items()
    } == {
        "split": (["starpilot"], True, True, True, 256),
        "dmonitoring": (["dmonitoring"], True, False, True, 1440),
        "network": ([], False, False, False, 512),
    }
    assert found["split"].exports["starpilot"].container == "oob" and found["network"].entry.limits.kernels == 9


def test_a_models_own_keys_win_and_mappings_merge(kiln):
    own = {"exports": ["sunnypilot"], "fused": False, "footage": None, "limits": {"kernels": 3, "step_ms": None}}
    own["catalog"] = {"name": "Mine", "extra": {"rank": None}}
    kiln.write("staged/s_supercombo.onnx", "")
    staged = {"folder": "staged", "each": {"model_size": "128x64"}}
    found = models_of(kiln, {"m": {"onnx": {"synthetic": "split"}, **own}}, staged=staged)
    entry = found["m"].entry
    assert ([*found["m"].exports], entry.fused, entry.footage) == (["sunnypilot"], False, "drive")
    assert (entry.limits.kernels, entry.limits.step_ms, entry.catalog.series) == (3, 50, "all")
    assert entry.catalog.extra == {"environment": "release", "rank": None}
    assert (found["s"].model_size, found["s"].entry.fused) == ((128, 64), True)


@pytest.mark.parametrize(
    ("defaults", "complaint"),
    [
        ({"onnx": "a.onnx"}, "each model has its own"),
        ({"exports": ["starpilto"]}, "did you mean starpilot"),
        ({"targets": ["car"]}, "there is no target car"),
        ({"cameras": ["3x3"]}, ""),
    ],
)
def test_a_wrong_default_is_refused_at_its_own_line(kiln, defaults, complaint):
    with pytest.raises(KilnError, match=rf"models.yaml:[56]: defaults.{next(iter(defaults))}: .*{complaint}"):
        load(kiln.registry({"m": {"onnx": {"synthetic": "split"}}}, target="cpu", defaults=defaults).folder)


def test_the_quotes_tell_an_extra_keys_type(kiln):
    text = """
        version: 1
        x-shared: &shared {index: 3}
        models:
          m: {onnx: a.onnx, catalog: {extra: {<<: *shared, text: "3", id: 010, deep: [{a: -1.5, b: no}]}}}
    """
    extra = load(kiln.write("models.yaml", text).folder).models["m"].entry.catalog.extra
    assert extra == {"index": 3, "text": "3", "id": "010", "deep": [{"a": -1.5, "b": False}]}


def test_a_default_for_an_input_or_a_slice_counts_only_where_the_file_has_room_for_it(kiln):
    for name, sides in (("free", [1, "n"]), ("fixed", [1, 3])):
        x, y = (helper.make_tensor_value_info(each, TensorProto.FLOAT, sides) for each in ("x", "outputs"))
        graph = helper.make_graph([helper.make_node("Relu", ["x"], ["outputs"])], name, [x], [y])
        save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), kiln.folder / name)
    defaults = {"input_shapes": {"x": [1, 5]}, "input_ranges": {"x": [0, 1]}, "tolerance": {"plan": {"atol": 1}}}
    models = {name: {"onnx": {"network": name}, "tolerance": {"rtol": 0.1}} for name in ("free", "fixed")}
    models["dm"] = {"onnx": {"synthetic": "dmonitoring"}}
    models["wrong"] = models["free"] | {"input_ranges": {"z": [0, 1]}}
    kiln.registry(models, defaults=defaults | {"output_slices": {"all": [0, 2]}})
    run = kiln.fail("--continue", *(f"metadata:{name}:family" for name in models))
    assert run.failed == {"metadata:wrong:family"} and "`input_ranges` names z" in run.output
    read = [
        pickle.loads(next(kiln.build(name).rglob("*metadata.pkl")).read_bytes()) for name in ("free", "fixed", "dm")
    ]
    assert [each["input_shapes"].get("x") for each in read] == [(1, 5), (1, 3), None]
    assert ["all" in each["output_slices"] for each in read] == [True, True, False]
