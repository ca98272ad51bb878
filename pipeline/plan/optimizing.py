"""What a target's `optimize` adds to a plan: a rewritten graph, options for the compile steps, and the tuner."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from modelkiln_runtime.format.devices import facts_of
from pipeline.plan.step import Step
from pipeline.target import environment
from pipeline.target.target import Target
from stages.protocol import tuning_file
from stages.protocol.capabilities import Capabilities
from stages.protocol.compile import NetworkFiles, Prepare, Tune, WarpSpec
from stages.protocol.params import File, Record, Tuning
from stages.protocol.rewriting import PORTABLE, Rewriting


def _has_measured_gain(target: Target) -> bool:
    if target.device != "CPU":
        return facts_of(target.device).optimized
    cpu = environment.cpu_spec(target)
    return not target.cross and cpu.renderer == "CLANG" and cpu.arch.startswith("x86_64,")


class _TuneStep(Step):
    on_request = True


@dataclass(frozen=True)
class Optimizing:
    target: Target
    is_on: bool
    file: Path
    tuning: dict[str, str]  # the entries that change a kernel
    minutes: float  # how long a search may take

    @classmethod
    def of(cls, target: Target, root: Path, minutes: float) -> Self:
        is_on = _has_measured_gain(target) if target.entry.optimize is None else target.entry.optimize
        entries = tuning_file.read_entries(root / tuning_file.NAME, target.name) if is_on else {}
        tuning = {key: options for key, options in entries.items() if options != tuning_file.DEFAULT}
        return cls(target, is_on, root / tuning_file.NAME, tuning, minutes)

    @property
    def rewriting(self) -> Rewriting:
        target, facts = self.target, facts_of(self.target.device)
        plain = Rewriting((), target.device != "CPU", facts.float64, facts.textures and target.is_on("IMAGE"))
        if self.is_on:
            return plain.switched(*plain.choices, on=True)
        return plain.switched(*PORTABLE, on=target.entry.optimize is None)

    def prepare(self, source: File, normalized: File, network: NetworkFiles, outline: File) -> Prepare:
        prepared = network.onnx if self.rewriting.changes_weights else None
        return Prepare(source, normalized, network.signature, self.rewriting, prepared, network.parts, outline)

    def for_compile(self, kernels: Record[tuple[str, ...]]) -> Tuning | None:
        return Tuning(self.tuning, kernels) if self.is_on else None

    def tune(
        self,
        name: str,
        networks: dict[str, NetworkFiles],
        warps: tuple[WarpSpec, ...],
        capabilities: Record[Capabilities],
    ) -> Step:
        target, refusal = self.target, None
        if target.entry.cross:
            refusal = "tuning times kernels on the device itself: run it there, without `cross`"
        elif not self.is_on:
            refusal = f"the target {target.name} would not use a tuning: give it `optimize: true` in the registry"
        params = Tune({} if refusal else networks, warps, str(self.file), target.name, 60 * self.minutes, capabilities)
        return _TuneStep(name, params, refusal=refusal)
