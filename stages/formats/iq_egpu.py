"""IQ.Pilot's supercombo for an external GPU: the bare network in format 1, and the whole step in format 2."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import TensorSpec
from modelkiln_runtime.format.signature import COMPUTE, FLAT_NETWORK, HOST, Argument, Signature
from stages.export import policy
from stages.export.format import MODEL, OWN, Jit, Pickle, PickleExport, Subject

_GIVEN = ("traffic_convention", "action_t")
_INPUTS = ("img", "big_img", "desire_pulse", *_GIVEN, "features_buffer")


@dataclass(frozen=True)
class IqEgpu(PickleExport):
    format: Literal[1, 2] = 2

    holds_name = True

    def compiles(self) -> Literal["step", "network"]:
        return "network" if self.format == 1 else "step"

    def check(self, subject: Subject) -> None:
        wiring = subject.wiring
        if "supercombo" not in wiring.interfaces:
            raise KilnError("it takes only a supercombo")
        if wiring.family == "stateful":
            raise KilnError("its JIT gives one output, so it cannot hand back a stateful model's states")
        if self.format == 2:
            if wiring.inputs.keys() != set(_INPUTS):
                raise KilnError(
                    f"format 2 takes exactly {', '.join(_INPUTS)}, and the model takes {', '.join(wiring.inputs)}: "
                    "use `format: 1`"
                )
            policy.check(wiring)

    def signature(self, subject: Subject) -> Signature:
        wiring, interface = subject.wiring, subject.wiring.interfaces["supercombo"]
        flat = TensorSpec((interface.width,), "float32")
        if self.format == 1:
            return _network(_input_spec(subject), {interface.main_output: flat})
        step = policy.signature(wiring, _GIVEN)
        on_host = {"warped": replace(step.arguments["warped"], place=HOST)}
        return replace(step, arguments=step.arguments | on_host, outputs={"supercombo": flat})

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
        return {f"{stem}_policy_oob.pkl": Pickle(content | {"format": 2, "run_policy": Jit(OWN)}, "iq")}

    def consumer(self, content: Any) -> Signature:
        spec, outputs = content["input_spec"], {"outputs": TensorSpec((content["output_len"],), "float32")}
        if "format" not in content:
            return _network(spec, outputs)
        return policy.as_called({name: spec[name][0] for name in _INPUTS}, content["frame_skip"], outputs, HOST)


def _input_spec(subject: Subject) -> dict[str, tuple[tuple[int, ...], str]]:
    wiring = subject.wiring
    return {name: (spec.shape, "uint8" if name in wiring.images else "float32") for name, spec in wiring.inputs.items()}


def _network(spec: dict[str, tuple[tuple[int, ...], str]], outputs: dict[str, TensorSpec]) -> Signature:
    arguments = {name: Argument(shape, dtype, COMPUTE) for name, (shape, dtype) in spec.items()}
    return Signature(FLAT_NETWORK, arguments, outputs)


FORMAT = IqEgpu
