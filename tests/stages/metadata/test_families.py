"""The metadata stages on every interface that openpilot has shipped, and on components that do not fit."""

import json
import pickle
from collections import Counter
from dataclasses import replace

import onnx
import pytest

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import records
from modelkiln_runtime.format.families import Wiring, wire
from modelkiln_runtime.format.interface import Interface, TensorSpec
from modelkiln_runtime.format.signature import Signature
from stages.metadata import component as component_stage
from stages.metadata import family as family_stage
from stages.protocol.messages import Context
from stages.protocol.metadata import ReadComponent, WireFamily
from stages.protocol.params import File, Record
from stages.protocol.synthetic import FAMILIES, Blueprint
from stages.synthetic.build import write_model

COMPONENTS = {"supercombo": "supercombo", "off_policy": "off_policy", "on_policy": "on_policy", "policy": "policy"}
COMPONENTS |= {"vision": "vision", "dmonitoring": "dmonitoring", "navmodel": "network"}


def read_metadata(folder, component, blueprint, checkpoint=None):
    """Generates a file, and returns the pickle that the stage makes of it."""
    folder.mkdir()
    write_model(folder / "model.onnx", blueprint, 0)
    if checkpoint:
        model = onnx.load(folder / "model.onnx")
        properties = {entry.key: entry.value for entry in model.metadata_props}
        onnx.helper.set_model_props(model, properties | {"model_checkpoint": checkpoint})
        onnx.save(model, folder / "model.onnx")
    records = Record(folder / "interface", Interface), Record(folder / "signature", Signature)
    normalized = File(folder / "normalized")
    params = ReadComponent(component, File(folder), (), {}, File(folder / "metadata"), *records, normalized)
    component_stage.run(params, Context({}, folder, folder))
    return pickle.loads((folder / "metadata").read_bytes())


def blueprint_of(entry):
    inputs, outputs = (
        {name: (tuple(shape), entry[f"{side}_dtypes"][name]) for name, shape in entry[f"{side}_shapes"].items()}
        for side in ("input", "output")
    )
    slices = {name: tuple(bounds[:2]) for name, bounds in (entry["output_slices"] or {}).items()}
    return Blueprint(inputs, outputs, slices or None, entry["opsets"]["ai.onnx"])


def expected_history(entry, component):
    """The family, the frame skip, and the rows of the image, feature and desire queues."""
    shapes = entry["input_shapes"]
    if component == "network" or (component == "dmonitoring" and entry["input_dtypes"]["input_img"] != "uint8"):
        return "network", 1, None, None, None
    if component == "dmonitoring":
        return "dmonitoring", 1, None, None, None
    if "initial_state" in shapes:
        return "recurrent", 1, 2, 1, None
    rows = shapes.get("features_buffer", (0, 0))[1]
    if component == "supercombo":
        return "supercombo", *{99: (1, 2, 99, 100), 24: (4, 5, 96, 100), 32: (4, 5, 128, 132), 0: (4, 5, None, 100)}[
            rows
        ]
    return "multi_policy" if component == "off_policy" else "split", *(
        (1, 2, 100, 100) if rows == 100 else (4, 5, 97, 100)
    )


def test_every_interface_that_openpilot_shipped_gets_its_family_and_slices(data, tmp_path):
    entries = json.loads((data / "interfaces.json").read_bytes())
    kinds = [next(kind for word, kind in COMPONENTS.items() if word in entry["filename"]) for entry in entries]
    for index, (entry, kind) in enumerate(zip(entries, kinds, strict=True)):
        metadata = read_metadata(tmp_path / str(index), kind, blueprint_of(entry))
        assert metadata["output_slices"] == {
            name: slice(*part) for name, part in (entry["output_slices"] or {}).items()
        }
        for side in ("input_shapes", "output_shapes"):
            assert list(metadata[side].items()) == [(name, tuple(shape)) for name, shape in entry[side].items()]

    partners = {"vision": ["policy"], "policy": ["vision"], "on_policy": ["vision"]}
    partners["off_policy"] = ["vision", "on_policy"]
    families = Counter()
    for index, (entry, kind) in enumerate(zip(entries, kinds, strict=True)):
        members = {kind: index} | {partner: kinds.index(partner) for partner in partners.get(kind, ())}
        inputs = {name: Record(tmp_path / str(member) / "interface", Interface) for name, member in members.items()}
        size = [1440, 960] if kind == "dmonitoring" else [512, 256]
        params = WireFamily(inputs, tuple(size), None, {}, {}, (), Record(tmp_path / "wiring", Wiring))
        family_stage.run(params, Context({}, tmp_path, tmp_path))
        wiring = records.read(Wiring, tmp_path / "wiring")
        rows = {queue.name: queue.spec.shape[0] for queue in wiring.queues}
        found = (wiring.family, wiring.frame_skip, *map(rows.get, ("img_q", "feat_q", "desire_q")))
        assert found == expected_history(entry, kind), entry["commit"]
        families[wiring.family] += 1
    assert families == {
        "split": 29,
        "multi_policy": 6,
        "supercombo": 35,
        "recurrent": 10,
        "dmonitoring": 6,
        "network": 9,
    }


def test_metadata_pickles_equal_the_ones_that_forks_ship(data, tmp_path):
    paths = sorted((data / "metadata").glob("*.pkl"))
    assert len(paths) == 6
    for path in paths:
        real = pickle.loads(path.read_bytes())
        inputs, outputs = (
            {name: (shape, "float16") for name, shape in real[side].items()}
            for side in ("input_shapes", "output_shapes")
        )
        slices = {name: (part.start, part.stop) for name, part in real["output_slices"].items()}
        blueprint = Blueprint(inputs, outputs, slices)
        ours = read_metadata(tmp_path / path.stem, "supercombo", blueprint, real.get("model_checkpoint"))
        # Older forks' files have no checkpoint. The text tells types and order apart, which equality does not.
        assert repr(ours) == repr({"model_checkpoint": ours["model_checkpoint"]} | real)


def interface(family, component, slices=None, **shapes):
    blueprint = FAMILIES[family][component]
    inputs, outputs = (
        {name: TensorSpec(*port) for name, port in ports.items()} for ports in (blueprint.inputs, blueprint.outputs)
    )
    inputs |= {name: TensorSpec(shape, "float32") for name, shape in shapes.items()}
    return Interface(inputs, outputs, (blueprint.slices or {}) if slices is None else slices)


VISION, POLICY = interface("split", "vision"), interface("split", "policy")
OLD_POLICY = replace(POLICY, inputs={name.removesuffix("_pulse"): spec for name, spec in POLICY.inputs.items()})
MISFITS = {
    "cannot run without a policy": {"vision": VISION},
    "cannot run without a vision": {"policy": POLICY},
    "are not one model": {"vision": VISION, "supercombo": interface("supercombo", "supercombo")},
    "policy takes no features_buffer": {"vision": POLICY, "policy": VISION},
    "no camera image": {"supercombo": POLICY},
    "no hidden_state slice": {"vision": interface("split", "vision", slices={}), "policy": POLICY},
    "128 wide, but vision's hidden_state is 512": {
        "vision": VISION,
        "policy": interface("split", "policy", features_buffer=(1, 25, 128)),
    },
    r"features_buffer is \(1, 24, 512\) in off_policy": {
        "vision": VISION,
        "on_policy": POLICY,
        "off_policy": interface("split", "policy", features_buffer=(1, 24, 512)),
    },
    "one policy takes desire and another": {"vision": VISION, "on_policy": POLICY, "off_policy": OLD_POLICY},
    "a history must be": {"supercombo": interface("supercombo", "supercombo", desire_pulse=(1, 8))},
    "set `model_size`": {"supercombo": interface("supercombo", "supercombo", big_img=(1, 12, 64, 128))},
    "cannot replace state_feat_q": {"supercombo": interface("stateful", "supercombo", state_feat_q=(64, 1, 512))},
    "the output has only 6472": {"supercombo": interface("recurrent", "supercombo", initial_state=(1, 9000))},
}


@pytest.mark.parametrize("message", MISFITS)
def test_components_that_do_not_fit_are_refused(message):
    with pytest.raises(KilnError, match=message):
        wire(MISFITS[message], (512, 256))


@pytest.mark.parametrize("family", ["recurrent", "stateful"])
def test_a_model_with_its_own_state_takes_no_frame_skip(family):
    with pytest.raises(KilnError, match="remove `frame_skip`"):
        wire({"supercombo": interface(family, "supercombo")}, (512, 256), 4)
