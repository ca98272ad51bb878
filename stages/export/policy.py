"""`run_policy`, the step as StarPilot and IQ.Pilot call it: the fork owns four queues and packs the small inputs."""

import math
from collections.abc import Mapping, Sequence

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.interface import TensorSpec
from modelkiln_runtime.format.signature import COMPUTE, HOST, PACKED, PREVIOUS, Argument, Signature, fused_signature

_QUEUES = {
    "img_q": "the road camera's image",
    "big_img_q": "the wide camera's image",
    "feat_q": "features_buffer",
    "desire_q": "a history of desires",
}
INPUT_KEYS = (*_QUEUES, PACKED)


def check(wiring: Wiring) -> None:
    if not wiring.driving:
        raise KilnError("it is no driving model")
    queues = {queue.name for queue in wiring.queues if queue.feeds != "initial_state"}
    if lacking := [what for name, what in _QUEUES.items() if name not in queues]:
        raise KilnError(f"the fork passes {' and '.join(lacking)}, which the model does not take")


def signature(wiring: Wiring, given: Sequence[str]) -> Signature:
    """`given` are the caller's inputs, in the order in which they follow the desire."""
    step = fused_signature(wiring)
    packed = {name: step.packed[name] for name in (wiring.desire or "", *given)}
    if wiring.family == "supercombo":
        packed[PREVIOUS] = wiring.inputs["features_buffer"].shape[-1]
    return with_packed(step.arguments, packed, step.outputs)


def with_packed(arguments: dict[str, Argument], packed: dict[str, int], outputs: dict[str, TensorSpec]) -> Signature:
    tensor = Argument((sum(packed.values()),), "float32", HOST)
    return Signature("step", arguments | {PACKED: tensor}, outputs, packed)


def as_called(
    shapes: Mapping[str, tuple[int, ...]], skip: int, outputs: dict[str, TensorSpec], warped_on: str
) -> Signature:
    """The fork's own rule for its queues. It shares nothing with the wiring, which it is there to check."""
    image = next(shape for name, shape in shapes.items() if "img" in name)
    desire = "desire_pulse" if "desire_pulse" in shapes else "desire"
    (_, desires, desire_width), (_, features, feature_width) = shapes[desire], shapes["features_buffer"]
    feeds_itself = len(outputs) == 1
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
