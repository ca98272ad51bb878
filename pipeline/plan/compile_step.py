"""The step that compiles networks. It tells which other steps have the same architecture, and can reuse its work.

That only orders work: the stage decides for itself what it can reuse, so a wrong guess costs only time.
"""

from dataclasses import dataclass

from modelkiln_runtime.files import file_sha256
from modelkiln_runtime.format import records
from pipeline.plan.step import Step
from stages.protocol.compile import ARCHITECTURE, Architecture, CompileFused, CompileNetwork


@dataclass
class CompileStep(Step):
    has_affinity = True

    params: CompileNetwork | CompileFused

    def affinity(self) -> str:
        """It is equal for equal signatures and architectures."""
        params = self.params
        likeness: list[str | None] = [params.stage]
        if isinstance(params, CompileFused) and params.signature:
            likeness.append(file_sha256(params.signature.location))
        for network in params.networks.values() if isinstance(params, CompileFused) else [params.network]:
            digest = records.read(Architecture, network.parts.path / ARCHITECTURE).digest
            likeness += [digest, file_sha256(network.signature.location)]
        return repr(likeness)
