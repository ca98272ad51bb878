"""IQ.Pilot's supercombo for an external GPU.

Format 1 is the bare network, and 2 the fused model. 3 is the fused model with a warp in it, for each camera. 4 and 5
are 2 and 3 for a stateful model.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Literal

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.camera import nv12_layout
from modelkiln_runtime.format.interface import TensorSpec
from modelkiln_runtime.format.signature import COMPUTE, FLAT_NETWORK, HOST, Argument, Signature, network_signature
from stages.export import policy
from stages.export.conventions import called, changed, copy_size
from stages.export.format import MODEL, OWN, Camera, Jit, Own, Pickle, PickleExport, Subject, need_cameras, own_steps

_WITH_WARP, _STATEFUL = (3, 5), (4, 5)


@dataclass(frozen=True)
class IqEgpu(PickleExport):
    format: Literal[1, 2, 3, 4, 5] = 2

    holds_name = checks_zeros = True

    def own_units(self, components: Sequence[str], cameras: Sequence[Camera]) -> dict[str, Own]:
        return (
            own_steps(cameras) if self.format in _WITH_WARP else {OWN: Own("network" if self.format == 1 else "step")}
        )

    def check(self, subject: Subject) -> None:
        wiring = subject.wiring
        if "supercombo" not in wiring.interfaces:
            raise KilnError("it takes only a supercombo")
        if self.format in _STATEFUL:
            policy.check_stateful(wiring, instead="use `format: 2` or 3")
        elif wiring.stateful:
            raise KilnError(f"format {self.format} has no place for a stateful model's states: use `format: 4` or 5")
        elif self.format != 1:
            policy.check_stock(wiring, instead="use `format: 1`")
        if self.format in _WITH_WARP:
            need_cameras(subject)

    def signature(self, subject: Subject) -> Signature:
        wiring, interface = subject.wiring, subject.wiring.interfaces["supercombo"]
        flat = TensorSpec((interface.width,), "float32")
        if self.format == 1:
            return _network(_input_spec(subject), {interface.main_output: flat})
        if self.format in _STATEFUL:
            step = called(policy.stateful_signature(wiring), successors=wiring.states)
        else:
            step = policy.signature(wiring, policy.STOCK_GIVEN)
        return replace(changed(step, "warped", place=HOST), outputs={"supercombo": flat})

    def files(self, subject: Subject) -> dict[str, Pickle]:
        sha256 = subject.sources["supercombo"]
        content: dict[str, Any] = {
            "model_key": subject.name,
            "model_sha256": sha256,
            "output_len": subject.wiring.interfaces["supercombo"].width,
            "frame_skip": subject.wiring.frame_skip,
            "input_spec": _input_spec(subject),
            "input_device": subject.device,
        }
        stem = f"egpu_{MODEL}_{sha256[:8]}_amd"
        if self.format == 1:
            return {f"{stem}_tinygrad.pkl": Pickle(content | {"run_model": Jit(OWN)})}
        content["format"] = self.format
        if self.format in _STATEFUL:
            content["state_pairs"] = dict(subject.wiring.states)
        if self.format not in _WITH_WARP:
            return {f"{stem}_policy_oob.pkl": Pickle(content | {"run_policy": Jit(OWN)}, "iq")}
        content["frame_copy_size"] = {camera: copy_size(camera) for camera in subject.cameras}
        content["nv12"] = {camera: astuple(nv12_layout(*camera))[:5] for camera in subject.cameras}
        return {f"{stem}_model_oob2.pkl": Pickle(content | {"run_model": policy.steps(subject)}, "iq")}

    def consumer(self, content: Any) -> Signature:
        spec, outputs = content["input_spec"], {"outputs": TensorSpec((content["output_len"],), "float32")}
        if "format" not in content:
            return _network(spec, outputs)
        if "state_pairs" in content:
            return policy.as_called_with_states(spec, content["state_pairs"], outputs, HOST)
        shapes = {name: spec[name][0] for name in policy.STOCK_INPUTS}
        return policy.as_called(shapes, content["frame_skip"], outputs, HOST)


def _input_spec(subject: Subject) -> dict[str, tuple[tuple[int, ...], str]]:
    wiring = subject.wiring
    own = network_signature("supercombo", wiring.interfaces["supercombo"]).arguments
    kept = (*wiring.images, *wiring.states)  # all else comes as float32
    return {name: (spec.shape, spec.dtype if name in kept else "float32") for name, spec in own.items()}


def _network(spec: dict[str, tuple[tuple[int, ...], str]], outputs: dict[str, TensorSpec]) -> Signature:
    arguments = {name: Argument(shape, dtype, COMPUTE) for name, (shape, dtype) in spec.items()}
    return Signature(FLAT_NETWORK, arguments, outputs)


FORMAT = IqEgpu
