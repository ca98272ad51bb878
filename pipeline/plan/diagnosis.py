"""Finds the node behind a component's failure, by compiling and validating ever smaller parts of its graph.

The parts go through the very stages that failed, on the same device, so this finds what a crash or a fused kernel does.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.signature import Signature
from pipeline.plan.paths import BuildPaths
from pipeline.plan.step import RunStage
from stages.protocol.compile import Capture, Compiled, CompileNetwork, NetworkFiles
from stages.protocol.diagnosis import CutGraph, Failure, Survey, SurveyGraph, first_wrong
from stages.protocol.drive import FindFailedFrames, Itinerary
from stages.protocol.failures import StageFailure, failure_of
from stages.protocol.params import File
from stages.protocol.validate import Measurements, NetworkValidation, Report, UnitLimits, Validate

_WITHOUT_IT = "export the model without that node"
_ANOTHER_WAY = f"{_WITHOUT_IT}, or give the target another `tinygrad`"


@dataclass(frozen=True)
class _Component:
    source: File
    compile: CompileNetwork
    validation: NetworkValidation

    def _survey(self, failure: Failure | None, files: BuildPaths, run: RunStage) -> Survey:
        survey = files.record("graph", "survey", Survey)
        run(SurveyGraph(self.source, self.compile.network, failure, survey))
        return survey.read()

    def _try(self, value: str, failure: Failure | None, files: BuildPaths, run: RunStage) -> StageFailure | None:
        """Why the part that ends in this value fails, if it does."""
        network = NetworkFiles(
            files.onnx("part"), files.graph_parts("part"), files.record("part", "signature", Signature)
        )
        unit = Compiled(files.artifact("part"), files.record("part", "capture", Capture))
        interface, expected = files.record("part", "interface", Interface), files.expected("part") if failure else None
        whole, tuning = (self.source, self.compile.network, self.validation.interface), self.compile.optimize
        tuning = tuning and replace(tuning, kernels=files.record("part", "kernels", tuple[str, ...]))
        try:
            run(CutGraph(*whole, failure, value, network, interface, expected))
            run(replace(self.compile, unit=unit, optimize=tuning, network=network))
            if expected:
                validation = NetworkValidation(
                    unit, UnitLimits(), None, interface, expected, self.validation.tolerance, False
                )
                records = files.record("part", "report", Report), files.record("part", "measurements", Measurements)
                run(Validate(validation, *records))
        except KilnError as error:
            return failure_of(error)
        return None


def _verdict(failure: StageFailure | None, is_alike: Callable[[StageFailure], bool]) -> bool | None:
    """A part that fails in another way tells nothing."""
    return False if failure is None else is_alike(failure) or None


class ParityDiagnosis(_Component):
    def applies_to(self, failure: StageFailure) -> bool:
        return failure.has_wrong_values

    def find(self, failure: StageFailure, folder: str, run: RunStage) -> str:
        found = self.search(Failure(self.validation.expected, failure.cause), BuildPaths(folder), run)
        return found or "No node diverges when the graph is cut off after it, so tinygrad errs only on the whole graph"

    def search(self, failure: Failure, files: BuildPaths, run: RunStage) -> str | None:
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
            f"The prepared graph is right, so its compile did it: {_ANOTHER_WAY}{advice}"
        )


@dataclass(frozen=True)
class DriveDiagnosis:
    itinerary: Itinerary
    components: Mapping[str, ParityDiagnosis]

    def applies_to(self, failure: StageFailure) -> bool:
        return failure.has_wrong_values

    def find(self, failure: StageFailure, folder: str, run: RunStage) -> str:
        files = BuildPaths(folder)
        for name in sorted(self.components, key=lambda name: name != "vision"):  # its errors reach the policies
            run(failed := FindFailedFrames(self.itinerary, failure.cause, name, files.expected("failed")))
            if found := self.components[name].search(Failure(failed.expected, failure.cause), files, run):
                return found
        return "No node diverges on the inputs that it should have had, so suspect the history"


class CompileDiagnosis(_Component):
    def applies_to(self, failure: StageFailure) -> bool:
        return failure.crash is not None

    def find(self, failure: StageFailure, folder: str, run: RunStage) -> str:
        files = BuildPaths(folder)
        nodes = self._survey(None, files, run).nodes

        def fails_alike(value: str) -> bool | None:
            return _verdict(self._try(value, None, files, run), lambda other: other.crash == failure.crash)

        if found := first_wrong(nodes, fails_alike):
            return f"The first node that tinygrad cannot compile is the {nodes[found].description}: {_ANOTHER_WAY}"
        return "Every node compiles when the graph is cut off after it, so tinygrad fails only on the whole graph"
