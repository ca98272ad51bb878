"""The two steps that validate a model's architecture with live weights. Equal architectures share both."""

from collections.abc import Iterator, Sequence

from modelkiln_runtime.format.manifest import TWIN
from pipeline.plan.step import Step
from pipeline.plan.units import FUSED, ModelUnits
from stages.protocol.compile import CompileFused, CompileNetwork, Prepare
from stages.protocol.params import Record
from stages.protocol.twin import ON_THE_DEVICE, MakeTwin, TwinComponent, TwinUnit, TwinVerdict, ValidateTwin


def twin_steps(units: ModelUnits, earlier: Sequence[Step], verdict: Record[TwinVerdict]) -> Iterator[Step]:
    """The twin is prepared and compiled in every way that the model's `earlier` steps do."""
    files, like = units.files, {network.parts.location: name for name, network in units.networks.items()}
    prepares = {like[step.params.parts.location]: step.params for step in earlier if isinstance(step.params, Prepare)}
    compiles = {}
    for step in earlier:
        subject, own = step.name.rpartition(":")[2], step.params
        if isinstance(own, CompileNetwork):
            kind, signature = like[own.network.parts.location], own.network.signature
            compiles[subject] = TwinUnit(kind, signature, own.container, own.keeps_calls)
        elif isinstance(own, CompileFused):
            compiles[subject] = TwinUnit(FUSED, own.signature, own.container, own.keeps_calls)
    components = {
        name: TwinComponent(files.outline(name), own.signature, units.covered[name].is_whole)
        for name, own in prepares.items()
    }
    first, likes = next(iter(prepares.values())), tuple(sorted({unit.like for unit in compiles.values()}))
    twin, wiring, ranges = files.file(TWIN), units.anonymous_wiring, units.model.entry.input_ranges
    yield Step(
        units.task("reference", TWIN), MakeTwin(components, wiring, ranges, first.rewriting, first.variant, likes, twin)
    )
    tuning = units.optimizing.for_compile(files.record(TWIN, "kernels", tuple[str, ...]))
    # It waits, so that it can relink what the model compiled, and so that a fault is first shown on the real weights.
    after = tuple(step.name for step in earlier if step.kind == "validate")
    kept = files.file(ON_THE_DEVICE)
    validate = ValidateTwin(twin, wiring, compiles, tuning, units.variant.kernels, units.capabilities, verdict, kept)
    yield Step(units.task("validate", TWIN), validate, after)
