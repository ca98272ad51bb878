"""Tiny driving models that repeat their inputs, so that a test can state exactly what history a model was given."""

import math
from dataclasses import replace
from pathlib import Path

from stages.protocol.synthetic import FAMILIES, Blueprint, consecutive
from stages.synthetic.builder import writing
from stages.synthetic.wiring import write_outputs

ECHO_FAMILIES = ("split", "multi_policy", "supercombo", "supercombo_20hz", "recurrent", "stateful")
FEATURE_WIDTH = 4
OVERFLOWS = 1e30  # a traffic_convention that makes every output NaN, in a model that `overflows`

_FEATURE_HISTORIES = ("features_buffer", "state_feat_q")
_CHANNELS_PER_FRAME = 6


def write_echo_models(folder, family, model_size=(16, 8), features=(FEATURE_WIDTH,), overflows=False):
    """Writes `<component>.onnx` for each component of a family, and returns the paths by component.

    Input names and row counts are those of `FAMILIES[family]`. Images are made for `model_size`, which the registry
    must then declare, features are 4 wide, and all that is not uint8 is float32, so every echo is exact.
    `features` are the sides that those 4 values have in a history.

    Each input X has a flat slice `echo_X`, oldest first. An off-policy names it `off_echo_X`, so both survive a merge.

    - An image input gives the top left luma pixel of each frame: two values. `new_img` gives (road, wide), and
      `state_img_q` five road frames, then five wide ones.
    - `features_buffer` and `state_feat_q` give column 0 of each row.
    - Any other input comes back whole: desire, desire histories, `initial_state` and the caller's own.

    A model with images ends in `hidden_state`: the newest road frame's pixel times (1, 2, 3, 4). So fill frame n with
    the value n, counting from 1: the echoes of images and features then list frame numbers, with 0 for an empty row.
    A stateful model echoes its states as it received them, and shifts them into `next_<state>`.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    paths = {component: folder / f"{component}.onnx" for component in FAMILIES[family]}
    for component, path in paths.items():
        with writing(path, echo_blueprint(family, component, model_size, features)) as graph:
            echoes = {name: _echo(graph, name, value) for name, value in graph.inputs.items()}
            parts = list(echoes.values())
            if road := next((name for name in echoes if "img" in name), None):
                newest = 0 if road == "new_img" else 1
                pixel = graph.cut(echoes[road], 1, newest, newest + 1)
                parts.append(graph.op("Mul", graph.constant([range(1, FEATURE_WIDTH + 1)]), pixel))
            outputs = graph.concat(parts, axis=1)
            if overflows and "traffic_convention" in echoes:
                side = graph.cut(echoes["traffic_convention"], 1, 0, 1)
                square = graph.op("Mul", side, side)
                outputs = graph.op("Add", outputs, graph.op("Sub", square, graph.op("Abs", square)))
            write_outputs(graph, graph.boundary(outputs))
    return paths


def echo_blueprint(family, component, model_size=(16, 8), features=(FEATURE_WIDTH,)) -> Blueprint:
    real = FAMILIES[family][component]
    prefix = "off_echo_" if component == "off_policy" else "echo_"
    inputs, widths = {}, {}
    for name, (shape, dtype) in real.inputs.items():
        if "img" in name:
            width = math.prod(shape[:-2]) // _CHANNELS_PER_FRAME
            shape = (*shape[:-2], model_size[1] // 2, model_size[0] // 2)
        elif name in _FEATURE_HISTORIES:
            width = math.prod(shape[:2])
            shape = (*shape[:2], *((2, 2) if len(shape) > 3 else features))
        else:
            shape = (1, FEATURE_WIDTH) if name == "initial_state" else shape
            width = math.prod(shape)
        inputs[name] = (shape, "uint8" if dtype == "uint8" else "float32")
        widths[prefix + name] = width
    if any("img" in name for name in inputs):
        widths["hidden_state"] = FEATURE_WIDTH
    outputs = {"outputs": ((1, sum(widths.values())), "float32")}
    outputs |= {f"next_{name}": port for name, port in inputs.items() if f"next_{name}" in real.outputs}
    return replace(real, inputs=inputs, outputs=outputs, slices=consecutive(**widths))


def _echo(graph, name, value):
    if "img" in name:
        value = graph.cut(graph.reshape(value, -1, _CHANNELS_PER_FRAME * math.prod(value.shape[-2:])), 1, 0, 1)
    elif name in _FEATURE_HISTORIES:
        value = graph.cut(graph.reshape(value, *value.shape[:2], -1) if len(value.shape) > 3 else value, 2, 0, 1)
    return graph.cast(graph.reshape(value, 1, -1))
