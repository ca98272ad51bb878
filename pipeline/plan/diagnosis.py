"""Finds the node behind a component's failure, by compiling and validating ever smaller parts of its graph.

The parts go through the very stages that failed, on the same device, so this finds what a crash or a fused kernel does.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.signature import Signature
from pipeline.plan.paths import BuildPaths
from pipeline.plan.step import RunAside
from stages.protocol.compile import Capture, Compiled, CompileNetwork, Network
from stages.protocol.diagnosis import CutGraph, Failure, Survey, SurveyGraph, first_wrong
from stages.protocol.footage import Drive, FindFailedFrames
from stages.protocol.params import File
from stages.protocol.validate import Limits, Measurements, NetworkValidation, Report, Validate

_WRONG_VALUES = ("parity:", "finite:")
_WITHOUT_IT = "export the model without that node"
_ANOTHER_WAY = f"{_WITHOUT_IT}, or give the target another `tinygrad`"
# How the cause of an exception or a crash begins, up to its first colon. Our own refusals begin otherwise.
_EXCEPTION = re.compile(r"tinygrad failed at |\w*(Error|Exception)\w*:|it crashed with ")


@dataclass(frozen=True)
class _Component:
    source: File
    compile: CompileNetwork
    validation: NetworkValidation

    def _survey(self, failure: Failure | None, files: BuildPaths, run: RunAside) -> Survey:
        survey = files.record("graph", "survey", Survey)
        run(SurveyGraph(self.source, self.compile.network, failure, survey))
        return survey.read()

    def _try(self, value: str, failure: Failure | None, files: BuildPaths, run: RunAside) -> str | None:
        """Why the part that ends in this value fails, if it does."""
        network = Network(files.onnx("part"), files.graph_parts("part"), files.record("part", "signature", Signature))
        unit = Compiled(files.artifact("part"), files.record("part", "capture", Capture))
        interface, expected = files.record("part", "interface", Interface), files.expected("part") if failure else None
        whole, tuning = (self.source, self.compile.network, self.validation.interface), self.compile.optimize
        tuning = tuning and replace(tuning, kernels=files.record("part", "kernels", tuple[str, ...]))
        try:
            run(CutGraph(*whole, failure, value, network, interface, expected))
            run(replace(self.compile, unit=unit, optimize=tuning, network=network))
            if expected:
                validation = NetworkValidation(
                    unit, Limits(), None, interface, expected, self.validation.tolerance, False
                )
                records = files.record("part", "report", Report), files.record("part", "measurements", Measurements)
                run(Validate(validation, *records))
        except KilnError as error:
            return str(error)
        return None


def _verdict(cause: str | None, is_alike: Callable[[str], object]) -> bool | None:
    """A part that fails in another way tells nothing."""
    return False if cause is None else bool(is_alike(cause)) or None


class ParityDiagnosis(_Component):
    def applies_to(self, cause: str) -> bool:
        return cause.startswith(_WRONG_VALUES)

    def find(self, cause: str, folder: str, run: RunAside) -> str:
        found = self.search(Failure(self.validation.expected, cause), BuildPaths(folder), run)
        return found or "No node diverges when the graph is cut off after it, so tinygrad errs only on the whole graph"

    def search(self, failure: Failure, files: BuildPaths, run: RunAside) -> str | None:
        survey = self._survey(failure, files, run)
        if survey.wrongly_prepared:
            advice = "give the target `optimize: false`" if self.compile.optimize else _WITHOUT_IT
            return (
                f"The first node that diverges is the {survey.nodes[survey.wrongly_prepared].description}. modelkiln's "
                f"preparation of the graph did it, not tinygrad: {advice}, and report this"
            )
        found = first_wrong(
            survey.nodes, lambda value: _verdict(self._try(value, failure, files, run), self.applies_to)
        )
        if not found:
            return None
        advice = "; `optimize: false` leaves out modelkiln's kernel options too" if self.compile.optimize else ""
        return (
            f"The first node that diverges is the {survey.nodes[found].description}. "
            f"tinygrad did it, not modelkiln's preparation: {_ANOTHER_WAY}{advice}"
        )


@dataclass(frozen=True)
class FootageDiagnosis:
    drive: Drive
    components: Mapping[str, ParityDiagnosis]

    def applies_to(self, cause: str) -> bool:
        return cause.startswith(_WRONG_VALUES)

    def find(self, cause: str, folder: str, run: RunAside) -> str:
        files = BuildPaths(folder)
        failed = FindFailedFrames(self.drive, files.record("failed", "component", str), files.expected("failed"))
        run(failed)
        found = self.components[name := failed.component.read()].search(Failure(failed.expected, cause), files, run)
        return found or f"No node of {name} diverges on the inputs that it should have had, so suspect its history"


class CompileDiagnosis(_Component):
    def applies_to(self, cause: str) -> bool:
        return bool(_EXCEPTION.match(cause))

    def find(self, cause: str, folder: str, run: RunAside) -> str:
        files, kind = BuildPaths(folder), cause.partition(":")[0]
        nodes = self._survey(None, files, run).nodes

        def fails_alike(value: str) -> bool | None:
            return _verdict(self._try(value, None, files, run), lambda other: other.partition(":")[0] == kind)

        if found := first_wrong(nodes, fails_alike):
            return f"The first node that tinygrad cannot compile is the {nodes[found].description}: {_ANOTHER_WAY}"
        return "Every node compiles when the graph is cut off after it, so tinygrad fails only on the whole graph"
