"""What a target's `optimize` and its tuning add to a plan: a rewritten graph, and options for the compile steps."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from modelkiln_runtime.format.devices import facts_of
from pipeline.target import environment
from pipeline.target.target import Target
from pipeline.text import counted
from stages.protocol import tuning_file
from stages.protocol.compile import NetworkFiles, Prepare
from stages.protocol.params import File, Record, Tuning
from stages.protocol.rewriting import PORTABLE, Rewrite, Rewriting
from stages.protocol.variant import GraphVariant, Variant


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
    variants: dict[str, Variant]  # by subject; it is empty unless one differs from the default
    notes: tuple[str, ...]
    minutes: float  # how long a search may take

    @classmethod
    def of(cls, target: Target, root: Path, minutes: float) -> Self:
        is_on = _has_measured_gain(target) if target.entry.optimize is None else target.entry.optimize
        stored = tuning_file.read(file := root / tuning_file.NAME, target.name, target.entry.optimize is not False)
        tuning = {key: options for key, options in stored.kernels.items() if is_on and options != tuning_file.DEFAULT}
        variants = {subject: history.variant for subject, history in stored.subjects.items()}
        notes = []
        if tuning and target.device != "CPU":
            notes.append(
                f"{file.name} has options for {counted(len(tuning), 'kernel')} of {target.name}, which are unused, "
                "since only a CPU takes them now: delete those lines, and run `tune` again"
            )
            tuning = {}
        is_tuned = any(variant != Variant() for variant in variants.values())
        return cls(target, is_on, file, tuning, variants if is_tuned else {}, tuple(notes), minutes)

    @cached_property
    def variants_text(self) -> str:
        return json.dumps({key: {} if each == Variant() else asdict(each) for key, each in self.variants.items()})

    @cached_property
    def may_change_weights(self) -> bool:
        graphs = (GraphVariant(), *(variant.graph for variant in self.variants.values()))
        return any(graph.applied(self.rewriting).changes_weights for graph in graphs)

    @property
    def rewriting(self) -> Rewriting:
        target, facts = self.target, facts_of(self.target.device)
        plain = Rewriting((), target.device != "CPU", facts.float64, facts.textures and target.is_on("IMAGE"))
        chosen = plain.switched(*(plain.choices if self.is_on else PORTABLE), on=target.entry.optimize is not False)
        if is_native_cuda := target.device == "CUDA" and not target.cross:
            chosen = chosen.switched(Rewrite.PAD_AHEAD, on=False)  # our kernels pad at no cost
        # Our own kernels take any size, and tinygrad does its own padding for textures and with TC_OPT=2.
        has_our_kernels = self.is_on and (target.device == "CPU" or is_native_cuda)
        takes_any_size = has_our_kernels or plain.textures or target.env.get("TC_OPT") == "2"
        return chosen.switched(Rewrite.ROUND_SIZES, on=False) if takes_any_size else chosen

    def prepare(
        self, source: File, normalized: File, network: NetworkFiles, outline: File, variant: Record[GraphVariant]
    ) -> Prepare:
        prepared = network.onnx if self.may_change_weights else None
        return Prepare(source, normalized, network.signature, self.rewriting, prepared, network.parts, outline, variant)

    def for_compile(self, kernels: Record[tuple[str, ...]]) -> Tuning | None:
        return Tuning(self.tuning, kernels) if self.is_on else None
