"""The layout that tinygrad's own compile script gives any ONNX file, and that the newest openpilot and sunnypilot load.

Every input is a keyword on the networks' device, and the JIT assigns the caller's output buffers.
"""

import base64
import pickle
from collections.abc import Mapping
from typing import Any

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.interface import TensorSpec
from modelkiln_runtime.format.signature import (
    BUFFERS,
    COMPUTE,
    HOST,
    TENSOR,
    Argument,
    Convention,
    Signature,
    fused_signature,
    network_signature,
)
from stages.export import conventions, policy
from stages.export.conventions import FRAMES, MATRICES, called, changed, joined
from stages.export.format import OWN, Camera, Jit, Subject

Specs = dict[str, tuple[tuple[int, ...], str, str]]  # by name: shape, NumPy's dtype, device


def check(wiring: Wiring) -> None:
    if wiring.driving:
        policy.check_stateful(wiring)
    (interface,) = wiring.interfaces.values()
    if interface.main_output != "outputs":
        raise KilnError("the fork reads the output named `outputs`, and the model has none")
    if not interface.slices:
        raise KilnError("the fork reads the output's slices, and the file has none: declare `output_slices`")


def signature(wiring: Wiring) -> Signature:
    """The model is driver monitoring or stateful. A stateful one writes each next state over the state itself."""
    ((component, interface),) = wiring.interfaces.items()
    if not wiring.driving:
        network = network_signature(component, interface)
        return called(changed(network, *network.arguments, place=COMPUTE), results=BUFFERS)
    step = fused_signature(wiring)
    names = {"warped": "new_img", component: "outputs"}
    choices = {"names": names, "views": tuple(step.packed), "results": BUFFERS, "successors": wiring.states}
    return called(changed(conventions.unpacked(step, wiring, COMPUTE), "warped", place=COMPUTE), **choices)


def content(subject: Subject) -> dict[str, Any]:
    ((component, interface),) = subject.wiring.interfaces.items()
    own = signature(subject.wiring)
    convention = own.convention or Convention()
    inputs, outputs = convention.renamed(own.arguments), convention.renamed(own.outputs)
    outputs |= {successor: inputs[state] for state, successor in convention.successors.items()}
    properties = dict(subject.properties[component])
    if not properties.get("output_slices"):  # the registry declares them
        properties["output_slices"] = base64.encodebytes(pickle.dumps(interface.output_slices, protocol=4)).decode()
    return {
        "metadata": {"metadata": properties}
        | {key: interface.metadata[key] for key in ("input_shapes", "output_shapes")},
        "run": Jit(OWN),
        "input_specs": _specs({name: inputs[name] for name in interface.inputs}, subject.device),
        "output_specs": _specs(outputs, subject.device),  # in the order in which the JIT takes the buffers
    }


def warp_signature(subject: Subject, camera: Camera) -> Signature:
    """The warp runs on the networks' device, even where that is an eGPU."""
    warp = conventions.warp(subject, camera)
    if warp.monitors:
        names = {"frame": "input_frame", "tfm": "M_inv"}
        return called(changed(warp, "frame", place=COMPUTE), names=names, results=TENSOR)
    warp = changed(warp, *FRAMES, shape=(conventions.copy_size(camera),), place=COMPUTE)
    warp = joined(warp, "input_frame", *FRAMES, place=COMPUTE, stacked=True)
    warp = joined(warp, "M_inv", *MATRICES, place=COMPUTE, stacked=True)
    return called(warp, views=("M_inv", "input_frame"), results=TENSOR)


def warp_content(subject: Subject, camera: Camera, unit: str) -> dict[str, Any]:
    warp = warp_signature(subject, camera)
    convention = warp.convention or Convention()
    inputs = convention.renamed(warp.arguments) if warp.monitors else convention.blocks
    return {"metadata": {}, "run": Jit(unit), "input_specs": _specs(inputs, subject.device)}


def _specs(specs: Mapping[str, TensorSpec], device: str) -> Specs:
    return {
        name: (spec.shape, spec.dtype, "NPY" if isinstance(spec, Argument) and spec.place == HOST else device)
        for name, spec in specs.items()
    }
