"""The parts from which a format declares its JITs. Each takes a signature, and gives it with one choice made.

Start from `policy.signature`, `fused_signature`, `network_signature` or `warp`. A JIT that is declared in this way is
compiled, validated and verified with no more code.
"""

from dataclasses import replace
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.interface import TensorSpec
from modelkiln_runtime.format.signature import (
    COMPUTE,
    HOST,
    IMAGE_QUEUES,
    PACKED,
    Argument,
    Block,
    Convention,
    Signature,
    fused_signature,
    warp_signature,
)
from modelkiln_runtime.format.signature import FRAMES as FRAMES
from modelkiln_runtime.format.signature import MATRICES as MATRICES
from stages.protocol.export import Camera, Subject

_LEAST_ZOOM = 1.5  # in a smaller camera's frame, two pixels of a sample's picture would have to share a byte


def called(signature: Signature, **choices: Any) -> Signature:
    """Sets how the JIT is called. The choices are fields of `Convention`."""
    return replace(signature, convention=replace(signature.convention or Convention(), **choices))


def changed(signature: Signature, *names: str, **traits: Any) -> Signature:
    """Gives some arguments another `place` or `shape`."""
    arguments = {name: replace(signature.arguments[name], **traits) for name in names}
    return replace(signature, arguments=signature.arguments | arguments)


def joined(signature: Signature, keyword: str, *parts: str, place: str, stacked: bool = False) -> Signature:
    """Packs several arguments into one tensor: as flat bytes, or `stacked` along a new first axis."""
    specs = [signature.arguments[name] for name in parts]
    block = Block((sum(spec.nbytes for spec in specs),), "uint8", place, parts=parts)
    if stacked:
        block = replace(block, shape=(len(parts), *specs[0].shape), dtype=specs[0].dtype)
    return called(signature, blocks=(signature.convention or Convention()).blocks | {keyword: block})


def unpacked(step: Signature, wiring: Wiring, place: str) -> Signature:
    """Makes each small input a tensor of its own, in place of the packed one."""
    shapes = {name: wiring.given[name].shape if name in wiring.given else (size,) for name, size in step.packed.items()}
    if wiring.stateful:
        shapes = {name: wiring.inputs[name].shape for name in shapes}
    arguments = {name: spec for name, spec in step.arguments.items() if name != PACKED}
    arguments |= {name: Argument(shape, "float32", place) for name, shape in shapes.items()}
    return replace(step, arguments=arguments, packed={})


def warp(subject: Subject, camera: Camera) -> Signature:
    return warp_signature(
        "driving_warp" if subject.wiring.driving else "monitoring_warp", camera, subject.wiring.model_size
    )


def copy_size(camera: Camera) -> int:
    """The bytes of a frame's two planes, which are all that a fork copies of it."""
    layout = nv12_layout(*camera)
    return layout.uv_offset + layout.stride * layout.chroma_rows


def with_image_queues(warp: Signature, wiring: Wiring) -> Signature:
    """Makes the warp keep both cameras' queues, and return the model's images."""
    step = fused_signature(wiring)
    images = {name: TensorSpec(wiring.inputs[name].shape, "uint8") for name in IMAGE_QUEUES.values()}
    arguments = warp.arguments | {name: step.arguments[name] for name in IMAGE_QUEUES}
    return called(replace(warp, arguments=arguments, outputs=images))


def without_image_queues(step: Signature, wiring: Wiring) -> Signature:
    """Makes the fused model take its images from a warp that was made `with_image_queues`."""
    images = {name: Argument(wiring.inputs[name].shape, "uint8", COMPUTE) for name in IMAGE_QUEUES.values()}
    others = {name: spec for name, spec in step.arguments.items() if name not in ("warped", *IMAGE_QUEUES)}
    return replace(step, arguments=images | others)


def with_warp(step: Signature, wiring: Wiring, camera: Camera) -> Signature:
    """Puts the warp inside the fused model.

    One block of bytes then holds the matrices, the packed inputs and the frames.
    """
    if any(side < _LEAST_ZOOM * least for side, least in zip(camera, wiring.model_size, strict=True)):
        raise KilnError(
            f"a warp inside the fused model can be checked only for a camera whose sides are {_LEAST_ZOOM} times the "
            f"`model_size` or more, and {camera[0]}x{camera[1]} is smaller: remove it from `cameras`"
        )
    arguments = {name: spec for name, spec in step.arguments.items() if name != "warped"}
    arguments |= dict.fromkeys(FRAMES, Argument((copy_size(camera),), "uint8", HOST))
    arguments |= dict.fromkeys(MATRICES, Argument((3, 3), "float32", HOST))
    return joined(replace(step, arguments=arguments, camera=camera), PACKED, *MATRICES, PACKED, *FRAMES, place=HOST)
