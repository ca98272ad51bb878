"""What a target's `optimize` adds to a plan: a prepared graph, options for the compile steps, and the tuner."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from modelkiln_runtime.format.devices import facts_of
from pipeline.plan.step import Step, Uses
from pipeline.target import environment
from pipeline.target.target import Target
from stages.protocol import tuning_file


def _has_measured_gain(target: Target) -> bool:
    if target.device != "CPU":
        return facts_of(target.device).optimized
    cpu = environment.cpu_spec(target)
    return not target.cross and cpu.renderer == "CLANG" and cpu.arch.startswith("x86_64,")


@dataclass(frozen=True)
class Optimizing:
    target: Target
    is_on: bool
    file: Path
    tuning: dict[str, str]  # the entries that change a kernel
    minutes: float  # that a search may take

    @classmethod
    def of(cls, target: Target, root: Path, minutes: float) -> Self:
        is_on = _has_measured_gain(target) if target.entry.optimize is None else target.entry.optimize
        entries = tuning_file.read_entries(root / tuning_file.NAME, target.name) if is_on else {}
        tuning = {key: options for key, options in entries.items() if options != tuning_file.DEFAULT}
        return cls(target, is_on, root / tuning_file.NAME, tuning, minutes)

    def prepare(self, name: str, source: str, prepared: str, after: tuple[str, ...]) -> Step:
        params = {"kind": "cpu" if self.target.device == "CPU" else "gpu"}
        return Step(name, "prepare.stage", {"onnx": source}, {"onnx": prepared}, params, Uses.TINYGRAD, after, memory=1)

    def compiling(self, step: Step, kernels: str) -> Step:
        """A step that captures a JIT, with the options for its kernels. It lists them in the file `kernels`."""
        if not self.is_on:
            return step
        params = {**step.params, "optimize": True, **({"tuning": self.tuning} if self.tuning else {})}
        return replace(step, params=params, outputs={**step.outputs, "kernels": kernels})

    def tune(self, name: str, inputs: dict[str, str], warps: list[dict[str, Any]]) -> Step:
        target, refusal = self.target, None
        if target.entry.cross:
            refusal = "tuning times kernels on the device itself: run it there, without `cross`"
        elif not self.is_on:
            refusal = f"the target {target.name} would not use a tuning: give it `optimize: true` in the registry"
        params = {"file": str(self.file), "target": target.name, "seconds": 60 * self.minutes, "warps": warps}
        params["optimize"] = True
        inputs = {} if refusal else inputs
        return Step(
            name,
            "tune",
            inputs,
            {},
            params,
            Uses.DEVICE,
            cached=False,
            memory=4,
            refusal=refusal,
            on_request=True,
        )
