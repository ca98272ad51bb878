"""One build of small releases that the runtime's tests share, and numbered frames to drive them with."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np

import modelkiln_runtime
from stages.protocol.synthetic import FAMILIES
from stages.synthetic.build import write_model
from tests.support.echo_models import ECHO_FAMILIES, write_echo_models
from tests.support.kiln import TINY

CAMERA = (384, 256)
LAYOUT = modelkiln_runtime.nv12_layout(*CAMERA)
EYE = np.eye(3, dtype=np.float32)
WIDE_OFFSET = 125  # frame n of the wide camera holds n plus this
_SMALL = {"cameras": ["384x256"], "model_size": "16x8"}


def variant(family, **shapes):
    """A family whose inputs have these shapes. None drops an input."""

    def changed(blueprint):
        inputs = {name: (shapes.get(name, shape), dtype) for name, (shape, dtype) in blueprint.inputs.items()}
        return replace(blueprint, inputs={name: port for name, port in inputs.items() if port[0]})

    return {component: changed(blueprint) for component, blueprint in FAMILIES[family].items()}


def echo_entries(kiln, families, **traits):
    """For each family, the registry's entries `<family>` and `<family>_fused`."""
    models = {}
    with patch.dict(FAMILIES, families):
        for name in families:
            paths = write_echo_models(kiln.folder / "onnx" / name, name, **traits)
            models[name] = {"onnx": {component: str(path) for component, path in paths.items()}, **_SMALL}
            models[f"{name}_fused"] = models[name] | {"fused": True}
    return models


def _other_entries(kiln):
    monitoring = variant("dmonitoring", input_img=(1, 96))["dmonitoring"]
    write_model(kiln.folder / "onnx/dmonitoring.onnx", monitoring, 0)
    large = replace(FAMILIES["network"]["network"], outputs={"outputs": ((1, 20000), "float32")})
    write_model(kiln.folder / "onnx/large.onnx", large, 0)
    return {
        "dmonitoring": {"onnx": {"dmonitoring": "onnx/dmonitoring.onnx"}, "cameras": ["384x256"], "model_size": "12x8"},
        "network": TINY,
        "sibling": {"onnx": {"synthetic": "network", "seed": 1}},
        "in_parts": {"onnx": {"network": "onnx/large.onnx"}, "split": {"limit_mib": 1, "part_mib": 1}},
        "other_policy": {
            "onnx": {"vision": "onnx/split/vision.onnx", "policy": "onnx/multi_policy/on_policy.onnx"},
            "behavior_version": "v15",
            **_SMALL,
        },
    }


def build_echoes(kiln):
    models = echo_entries(kiln, {name: FAMILIES[name] for name in ECHO_FAMILIES}, overflows=True) | _other_entries(kiln)
    kiln.registry(models).run()
    return kiln


def numbered(number):
    return np.full(LAYOUT.size, number, np.uint8)


def drive(model, number, **inputs):
    return model.step(numbered(number), numbered(number + WIDE_OFFSET), EYE, EYE, **inputs)
