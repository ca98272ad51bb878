"""validate:<model>:twin: repeats the model's compiles with the twin's weights, and holds each against onnxruntime."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.manifest import PARITY_OF, TWIN
from stages.compile import fused, network
from stages.process.channel import channel
from stages.process.child import apart
from stages.protocol.compile import Compiled, CompileFused, CompileNetwork, NetworkFiles
from stages.protocol.failures import StageFailed
from stages.protocol.messages import Context
from stages.protocol.params import File, Record
from stages.protocol.twin import TwinUnit, TwinUnitFiles, ValidateTwin
from stages.protocol.validate import OwnTolerance, UnitLimits, Validation
from stages.reference import expected
from stages.twin.files import TwinFiles
from stages.validate.checks import UnitChecks
from stages.validate.fused import fitted
from stages.validate.parity import ParityTolerance

T = TypeVar("T")
_MEANING = (
    "These kernels are wrong where the model's own weights leave them idle on the samples, and a road may not: "
    "give the target another `tinygrad`"
)


def run(params: ValidateTwin, context: Context) -> None:
    verdict, kernels = TwinFiles(params.twin.path).verdict.read(), set[str]()
    (folder := params.for_the_device.path).mkdir()
    for name, unit in params.units.items() if verdict.is_needed and not verdict.not_made else ():
        (files := TwinUnitFiles(folder / name)).folder.mkdir()
        kernels.update(_apart(name, partial(_compile, params, unit, files.compiled, context)))
        if not _apart(name, partial(_check, params, unit, files, context)):
            verdict = replace(verdict, not_made="with random weights, rounding drowns its outputs")
    if verdict.not_made:
        channel.note(f"no {TWIN} checks the parts that the samples leave off: {verdict.not_made}")
    if params.optimize:
        params.optimize.kernels.write(tuple(sorted(kernels)))
    params.verdict.write(verdict)


def _apart(name: str, work: Callable[[], T]) -> T:
    def quietly() -> T:
        channel.mute_notes()  # the model's own steps have given them
        return work()

    try:
        return apart(quietly)
    except StageFailed as error:
        cause = f"{TWIN}: {name} fails with live weights: {error}"
        raise StageFailed(replace(error.failure, cause=cause, has_wrong_values=False)) from None


def _compile(params: ValidateTwin, unit: TwinUnit, compiled: Compiled, context: Context) -> tuple[str, ...]:
    """Returns the names of the kernels that tuning can change."""
    kernels = Record(f"{compiled.artifact.location}.kernels", tuple[str, ...])
    tuning = params.optimize and replace(params.optimize, kernels=kernels)
    common = compiled, unit.container, tuning, params.capabilities
    more: dict[str, Any] = {"keeps_calls": unit.keeps_calls, "variant": params.variant}
    networks = {name: _network(params.twin, name) for name in params.wiring.read().interfaces}
    if own := networks.get(unit.like):
        own = replace(own, signature=unit.signature or own.signature)
        network.run(CompileNetwork(*common, own, **more), context)
    else:
        fused.run(CompileFused(*common, params.wiring, networks, unit.signature, **more), context)
    return kernels.read() if tuning else ()


def _network(twin: File, component: str) -> NetworkFiles:
    own = TwinFiles(twin.path).network(component)
    return replace(own, onnx=File(own.onnx.location, files=twin.files))


def _check(params: ValidateTwin, unit: TwinUnit, files: TwinUnitFiles, context: Context) -> bool:
    """Returns whether parity could tell anything."""
    wiring, expectations = params.wiring.read(), expected.read(TwinFiles(params.twin.path).expected(unit.like).path)
    checks = UnitChecks(Validation(files.compiled, UnitLimits(), files.cases), context, wiring=wiring)
    if unit.like not in wiring.interfaces:
        expectations = fitted(expectations, checks.signature, wiring)
    try:
        # A twin's outputs are no metres or radians, so the model's slices and its own tolerance do not apply.
        checks.check_parity({}, expectations, ParityTolerance.of(context.tools, OwnTolerance(), {}))
    except KilnError as error:
        raise KilnError(f"{str(error).removesuffix('.')}. {_MEANING}") from None
    checks.write_for_the_device()
    files.toolchain.write(context.tools)
    files.wiring.write(wiring)
    return not any(name.startswith(PARITY_OF) for name in checks.not_made)
