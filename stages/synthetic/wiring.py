"""What networks of every size do at their ends: sort the inputs by kind, and shift a stateful model's queues."""

import math
from dataclasses import dataclass

import numpy as np

from stages.synthetic import magnitudes
from stages.synthetic.builder import GraphBuilder, GraphValue

_NARROWEST_FEATURES = 32


@dataclass(frozen=True)
class Sources:
    image: GraphValue | None  # (1, channels, height, width): every image input, about 0 with a deviation of about 1
    histories: list[GraphValue]  # each (1, rows, features)
    vectors: dict[str, GraphValue]  # every other input by name, as (1, n)


def read_inputs(graph: GraphBuilder) -> Sources:
    images, histories, vectors = [], [], {}
    for name, port in graph.inputs.items():
        value = graph.cast(port)
        if "img" in name:
            images.append(_as_planes(graph, value))
        elif len(port.shape) == 3 and port.shape[-1] >= _NARROWEST_FEATURES:
            histories.append(graph.reshape(value, 1, -1, port.shape[-1]))
        else:
            vectors[name] = graph.reshape(value, 1, -1)
    image = graph.concat(images, axis=1) if images else None
    # Driving models take bytes even where they declare floats. The float `input_img` of others is already scaled.
    if image and any(port.dtype == "uint8" or "imgs" in name for name, port in graph.inputs.items()):
        per_channel = (1, image.shape[1], 1, 1)
        mean, deviation = (graph.constant(np.add(graph.random(per_channel, 2), centre)) for centre in (128, 64))
        image = graph.op("Div", graph.op("Sub", image, mean), deviation)
    return Sources(image, histories, vectors)


def input_deviation(name: str, width: int) -> magnitudes.Values:
    """Returns the deviation for an input's weights, chosen so that every input counts about equally."""
    # A desire history is nearly all zeros, and a single pulse must still show.
    is_desire = "desire" in name and "desired" not in name
    return (0.4 / math.sqrt(math.sqrt(width)) if is_desire else 0.6 / math.sqrt(width)) / magnitudes.of_input(
        name, width
    )


def write_outputs(graph: GraphBuilder, vector: GraphValue) -> None:
    """Writes the outputs. Each `next_<state>` drops its oldest row, and gains the new frames, desire or features."""
    graph.output(graph.output_name, vector)
    for name, state in graph.inputs.items():
        if f"next_{name}" not in graph.blueprint.outputs:
            continue
        if "img" in name:
            axis, newest = 1, graph.inputs["new_img"]
        elif "desire" in name:
            axis, newest = 0, graph.inputs["desire"]
        else:
            axis, newest = 0, graph.cut(vector, 1, *(graph.blueprint.slices or {})["hidden_state"])
        row = graph.reshape(graph.cast(newest, state.dtype), *state.shape[:axis], 1, *state.shape[axis + 1 :])
        graph.output(f"next_{name}", graph.concat([graph.cut(state, axis, 1, None), row], axis))


def _as_planes(graph: GraphBuilder, image: GraphValue) -> GraphValue:
    if len(image.shape) > 2:
        return graph.reshape(image, 1, -1, *image.shape[-2:])
    height = math.isqrt(image.size * 2 // 3)  # driver monitoring flattens a 3:2 image
    return graph.reshape(image, 1, 1, height if image.size % height == 0 else 1, -1)
