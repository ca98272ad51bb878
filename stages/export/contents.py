"""The check `contents`: what an export's files say of the model, and where they hold each JIT."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.signature import Convention, Signature
from stages.export.format import (
    Jit,
    Padding,
    Selftest,
    Subject,
)
from stages.protocol.compile import Capture
from stages.protocol.validate import (
    Validation,
    WarpValidation,
)
from stages.reference import second_reading


def jits(
    captures: Mapping[str, Capture], file: str, wanted: Any, found: Any, path: tuple[Any, ...] = ()
) -> Iterator[tuple[str | None, str, Any]]:
    """Checks a loaded file against its description. Yields the key, the unit's name and the JIT, for each JIT in it."""
    if isinstance(wanted, Jit):
        yield ": ".join(map(repr, path)) or None, wanted.unit, found
    elif isinstance(wanted, dict) and isinstance(found, dict):
        if wanted.keys() != found.keys():
            raise KilnError(f"contents: {file} has the keys {list(found)}, not {list(wanted)}")
        for key, value in wanted.items():
            yield from jits(captures, file, value, found[key], (*path, key))
    elif isinstance(wanted, Padding):
        return  # no fork reads it
    elif found != (captures[wanted.unit].digest if isinstance(wanted, Selftest) else wanted):
        raise KilnError(f"contents: {', '.join(map(str, path)) or 'all'} in {file} is not what was to be written")


def check_facts(content: Any, subject: Subject, *labels: str, required: Sequence[str] = ()) -> None:
    """A fork goes by what its files say of the model. The drive does not, and the files' description wrote that.

    `labels` are the file's name and the keys that lead to `content`. A `required` fact may not be left out.
    """
    if not isinstance(content, dict):
        return
    wiring, slices = subject.wiring, content.get("output_slices")
    own = [wiring.interfaces[name] for name in components_at(labels, wiring)]
    if isinstance(slices, str):  # these are the ONNX file's properties, whose other keys mean nothing to a fork
        slices, content = second_reading.decoded(slices), {}
    if slices is not None and all(slices != each.output_slices for each in own):
        raise KilnError(f"contents: {labels[0]} has other `output_slices` than the model")
    # A fork packs its inputs and finds its states by these.
    for key, side in {"input_shapes": "inputs", "output_shapes": "outputs"}.items():
        shapes = ([(name, spec.shape) for name, spec in getattr(each, side).items()] for each in own)
        if key in content and list(content[key].items()) not in shapes:
            raise KilnError(f"contents: {labels[0]} has other `{key}` than the model, or has them in another order")
    kind = {1: "supercombo", 2: "vision_policy"}.get(len(wiring.interfaces), "vision_multi_policy")
    facts = {"frame_skip": wiring.frame_skip, "state_pairs": wiring.states, "model_type": kind}
    layouts = {camera: nv12_layout(*camera) for camera in subject.cameras} if "nv12" in content else {}
    facts["nv12"] = {camera: (*camera, x.stride, x.luma_rows, x.chroma_rows) for camera, x in layouts.items()}
    facts["frame_copy_size"] = {camera: x.stride * (x.luma_rows + x.chroma_rows) for camera, x in layouts.items()}
    for key, right in (facts | {"behavior_version": subject.behavior_version}).items():
        if (found := content.get(key, None if key in required else right)) != right:
            raise KilnError(f"contents: {labels[0]} has a `{key}` of {found}, and the model's is {right}")
    for key, value in content.items():
        check_facts(value, subject, *labels, str(key))


def components_at(labels: Sequence[str], wiring: Wiring) -> list[str]:
    """The components that a fork may look for under these labels. It calls the policy that steers by either name."""
    roles = {"off_policy": ("off_policy",), "policy": ("on_policy", "policy"), "vision": ("vision",)}
    named = next((names for word, names in roles.items() if any(word in label for label in labels)), ())
    return [name for name in wiring.interfaces if name in named] or list(wiring.interfaces)


def check_place(name: str, checked: Validation, signature: Signature, subject: Subject, labels: Sequence[str]) -> None:
    """A fork finds a JIT by a file's name or by a key, and the drive goes by the unit's own name."""
    if name in subject.wiring.interfaces and name not in components_at(labels, subject.wiring):
        raise KilnError(f"contents: {name} lies in {labels[0]}, where the fork looks for another component")
    camera = checked.camera if isinstance(checked, WarpValidation) else signature.camera
    for label in labels if camera else ():
        sizes = {(int(width), int(height)) for width, height in re.findall(r"(\d+)(?:x|, )(\d+)", label)}
        if camera not in sizes and not sizes.isdisjoint(subject.cameras):
            raise KilnError(f"contents: {name} lies under {label}, where the fork looks for another camera's")


def check_specs(signature: Signature, content: Any, file: str) -> None:
    """In the generic layout a fork makes its tensors from these tables, and the drive from the signature."""
    if not isinstance(content, dict) or "input_specs" not in content:
        return
    convention = signature.convention or Convention()
    arguments = convention.renamed(signature.arguments)
    inputs = convention.blocks or arguments
    outputs = convention.renamed(signature.outputs) | {new: inputs[old] for old, new in convention.successors.items()}
    for key, specs in ({"input_specs": inputs} | ({} if signature.is_warp else {"output_specs": outputs})).items():
        written = {name: spec[:2] for name, spec in content[key].items()}
        right = {name: (spec.shape, spec.dtype) for name, spec in specs.items()}
        if written != right or (specs is outputs and list(written) != list(right)):  # its buffers go by position
            raise KilnError(f"contents: `{key}` in {file} has {written}, but the JIT takes {right}")
