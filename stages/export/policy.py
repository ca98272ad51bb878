"""`run_policy`, the fused model as most forks call it: they own the queues or states, and pack the small inputs."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.interface import TensorSpec
from modelkiln_runtime.format.manifest import warp_unit
from modelkiln_runtime.format.signature import COMPUTE, HOST, PACKED, PREVIOUS, Argument, Signature, fused_signature
from stages.export.format import Camera, Jit, Subject, own_steps

_QUEUES = {
    "img_q": "the road camera's image",
    "big_img_q": "the wide camera's image",
    "feat_q": "features_buffer",
    "desire_q": "a history of desires",
}
INPUT_KEYS = (*_QUEUES, PACKED)
STOCK_GIVEN = ("traffic_convention", "action_t")  # all that openpilot itself gives a model, in the order of its packing
# Validation packs a fork's inputs in this order, so it is written out and does not follow a change to the one above.
STOCK_INPUTS = ("img", "big_img", "desire_pulse", "traffic_convention", "action_t", "features_buffer")
_OTHER_FORMAT = "choose another format"


def check(wiring: Wiring) -> None:
    if not wiring.driving:
        raise KilnError("it is no driving model")
    queues = {queue.name for queue in wiring.queues if queue.feeds != "initial_state"}
    if lacking := [what for name, what in _QUEUES.items() if name not in queues]:
        raise KilnError(f"the fork passes {' and '.join(lacking)}, which the model does not take")
    if {"policy", "on_policy"} <= wiring.interfaces.keys():
        raise KilnError("it has both a policy and an on_policy, and the fork takes one of them")


def check_stock(wiring: Wiring, optional: Collection[str] = (), instead: str = _OTHER_FORMAT) -> None:
    """Refuses a model whose inputs are not openpilot's own, for a fork that passes them by fixed names."""
    if not {*STOCK_INPUTS} - {*optional} <= wiring.inputs.keys() <= {*STOCK_INPUTS}:
        raise KilnError(
            f"the fork passes exactly {', '.join(STOCK_INPUTS)}, "
            f"and the model takes {', '.join(wiring.inputs)}: {instead}"
        )


def check_stateful(wiring: Wiring, instead: str = _OTHER_FORMAT) -> None:
    if not wiring.stateful:
        raise KilnError(f"it is for a stateful model, and this is a {wiring.family} one: {instead}")
    if lacking := [name for name in ("desire", *STOCK_GIVEN) if name not in wiring.inputs]:
        raise KilnError(f"the fork sets {' and '.join(lacking)}, which the model does not take")


def need_pairs(wiring: Wiring) -> None:
    if any(name not in wiring.inputs or wiring.inputs[name].shape[1] != 12 for name in ("img", "big_img")):
        raise KilnError(f"its warp gives `img` and `big_img` of two frames each: {_OTHER_FORMAT}")


def need_frame_skip(wiring: Wiring, skip: int) -> None:
    if wiring.frame_skip != skip:
        raise KilnError(f"the fork would use a frame_skip of {skip}, and the model's is {wiring.frame_skip}")


def metadata_of(wiring: Wiring, components: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Each component's metadata, under the name that forks give that component."""
    primary = "on_policy" if "off_policy" in wiring.interfaces else "policy"
    names = {"supercombo": "model", "policy": primary, "on_policy": primary}
    return {names.get(name, name): wiring.interfaces[name].metadata for name in components}


def warps(subject: Subject) -> dict[Camera, Jit]:
    return {camera: Jit(warp_unit(camera)) for camera in subject.cameras}


def steps(subject: Subject) -> dict[Camera, Jit]:
    """The JITs that `own_steps` declares, by camera."""
    return dict(zip(subject.cameras, map(Jit, own_steps(subject.cameras)), strict=True))


def stateful_signature(wiring: Wiring) -> Signature:
    """Returns a stateful model's signature, with the small inputs packed in the ONNX file's order."""
    step = fused_signature(wiring)
    return replace(step, packed={name: step.packed[name] for name in wiring.inputs if name in step.packed})


def signature(wiring: Wiring, given: Sequence[str]) -> Signature:
    """Returns the signature of `run_policy`. `given` names the caller's inputs, in their order after the desire."""
    step = fused_signature(wiring)
    packed = {name: step.packed[name] for name in (wiring.desire or "", *given)}
    if wiring.queued_supercombo:
        packed[PREVIOUS] = math.prod(wiring.inputs["features_buffer"].shape[2:])
    return with_packed(step.arguments, packed, step.outputs)


def with_packed(arguments: dict[str, Argument], packed: dict[str, int], outputs: dict[str, TensorSpec]) -> Signature:
    tensor = Argument((sum(packed.values()),), "float32", HOST)
    return Signature("step", arguments | {PACKED: tensor}, outputs, packed)


def as_called(
    shapes: Mapping[str, tuple[int, ...]], skip: int, outputs: dict[str, TensorSpec], warped_on: str
) -> Signature:
    """The signature that a fork works out from the inputs' shapes. It checks our wiring, so it must not use that."""
    image = next(shape for name, shape in shapes.items() if "img" in name)
    desire = "desire_pulse" if "desire_pulse" in shapes else "desire"
    (_, desires, desire_width), (_, features, *feature_sides) = shapes[desire], shapes["features_buffer"]
    feature_width, feeds_itself = math.prod(feature_sides), len(outputs) == 1
    frames = Argument((skip * (image[1] // 6 - 1) + 1, 6, *image[2:]), "uint8", COMPUTE)
    feature_rows = skip * features if feeds_itself else skip * (features - 1) + 1
    arguments = {
        "warped": Argument((2, 6, *image[2:]), "uint8", warped_on),
        "img_q": frames,
        "big_img_q": frames,
        "feat_q": Argument((feature_rows, 1, feature_width), "float32", COMPUTE),
        "desire_q": Argument((skip * desires, 1, desire_width), "float32", COMPUTE),
    }
    others = [name for name in shapes if "img" not in name and name not in (desire, "features_buffer")]
    packed = {desire: desire_width} | {name: math.prod(shapes[name]) for name in others}
    return with_packed(arguments, packed | ({PREVIOUS: feature_width} if feeds_itself else {}), outputs)


def as_called_with_states(
    inputs: Mapping[str, tuple[tuple[int, ...], str]],
    states: Collection[str],
    outputs: dict[str, TensorSpec],
    warped_on: str,
) -> Signature:
    """The signature that a fork works out for a stateful model, from each input's shape and dtype."""
    arguments = {"warped": Argument(inputs["new_img"][0], "uint8", warped_on)}
    arguments |= {name: Argument(*inputs[name], COMPUTE) for name in states}
    packed = {name: math.prod(shape) for name, (shape, _) in inputs.items() if name not in ("new_img", *states)}
    return with_packed(arguments, packed, outputs)


def outputs_of(metadata: Mapping[str, Mapping[str, Any]]) -> dict[str, TensorSpec]:
    """What a fork expects of each component."""
    shapes = {name: each["output_shapes"] for name, each in metadata.items()}
    widths = {name: math.prod(own.get("outputs") or next(iter(own.values()))) for name, own in shapes.items()}
    return {name: TensorSpec((1, width), "float32") for name, width in widths.items()}
