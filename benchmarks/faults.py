"""Measures validation as mutation testing does: plants faults, and counts those that a build would have released.

The models are first built with no fault. Then the real metadata, prepare and compile steps are handed a faulty graph in
place of a model's own, and the real validate step judges what they made. A fault's effect is the most that it moves a
value in onnxruntime, on inputs that validation has not seen, as a multiple of that value's tolerance.
"""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks import back_end_faults
from benchmarks.bench import Bench
from benchmarks.building import building
from benchmarks.fault_results import FaultResult, check_in, report
from benchmarks.mutants import KNOWN, NETWORKS, SEEDED, Mutant
from modelkiln_runtime.format import records
from modelkiln_runtime.format.toolchain import Toolchain
from modelkiln_runtime.run import samples
from pipeline.execute.build import Build
from pipeline.plan.step import Step
from pipeline.project import Project
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.protocol.machine import cores
from stages.protocol.params import Uses, relocated
from stages.protocol.reference import NetworkReference
from stages.protocol.synthetic import FAMILIES
from stages.protocol.validate import OwnTolerance
from stages.reference import expected, making
from stages.reference.expected import Expected
from stages.reference.network import Reference
from stages.validate.parity import ParityTolerance

Unseen = dict[tuple[str, str], list[Expected]]  # by model and component

_ROUNDS = 2  # how often each seeded kind is planted, in each component and each way
_QUICK_COMPONENTS = (("split", "policy"), ("network", "network"))
_UNSEEN_SEED = 1234
_WAYS = {"relinked": {}, "plain": {"MODELKILN_WITHOUT": "relinking"}}  # each a target, with its settings


@dataclass(frozen=True)
class Fault:
    kind: str
    model: str
    component: str
    plant: Callable[[Mutant], str | None]  # a seeded one says what it did


def faults(bench: Bench) -> None:
    report(bench, (_in_graphs(bench) if bench.wants("graphs") else []) + back_end_faults.results(bench))


def _in_graphs(bench: Bench) -> list[FaultResult]:
    planted = {way: list(_faults(number, bench.quick)) for number, way in enumerate(_WAYS)}
    folder, results = _project(bench, {fault.model for own in planted.values() for fault in own}), list[FaultResult]()
    unseen: Unseen = {}
    for way, own in planted.items():
        components = sorted({(fault.model, fault.component) for fault in own})
        bench.kiln(folder, f"target={way}", *(f"validate:{model}:{component}" for model, component in components))
        # A component's faults take turns in its folders.
        groups = [[fault for fault in own if (fault.model, fault.component) == each] for each in components]
        with building(bench, folder, way) as (project, build), ThreadPoolExecutor(cores()) as threads:
            results += itertools.chain(*threads.map(partial(_try_each, bench, project, build, unseen), groups))
    return sorted(results, key=lambda each: each.kind in SEEDED)


def _try_each(bench: Bench, project: Project, build: Build, unseen: Unseen, group: list[Fault]) -> list[FaultResult]:
    results = []
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        for fault in group:
            results.append(result := _try(fault, project, build, Path(folder), unseen))
            bench.say(str(result))
    return results


def _faults(way: int, quick: bool) -> Iterator[Fault]:
    """A quick run shares the faults out between the two ways."""
    components = _QUICK_COMPONENTS if quick else [(name, part) for name in FAMILIES for part in FAMILIES[name]]
    known = [each for each in KNOWN if not quick or each.component in dict(components).values()]
    yield from (Fault(each.label, each.model, each.component, each.plant) for each in known[way * quick :: 1 + quick])
    seeded = enumerate(itertools.product(SEEDED, components, range(1 if quick else _ROUNDS)))
    for seed, (kind, component, _) in seeded:
        if not quick or (seed + seed // len(components)) % len(_WAYS) == way:
            yield Fault(kind, *component, partial(SEEDED[kind], random=np.random.default_rng([way, seed])))


def _project(bench: Bench, names: set[str]) -> Path:
    models = {name: {"onnx": f"{name}.onnx" if name in NETWORKS else {"synthetic": name}} for name in sorted(names)}
    targets: dict[str, object] = {way: {"extends": bench.target, "env": env} for way, env in _WAYS.items()}
    folder = bench.project("faults", cameras=[], models=models, targets=targets)
    for name, text in NETWORKS.items():
        onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}'), folder / f"{name}.onnx")
    return folder


def _try(fault: Fault, project: Project, build: Build, folder: Path, unseen: Unseen) -> FaultResult:
    steps = {
        kind: project.plan.steps[f"{kind}:{fault.model}:{fault.component}"]
        for kind in ("metadata", "reference", "prepare", "compile", "validate")
    }
    reference = steps["reference"].params
    assert isinstance(reference, NetworkReference)
    model, interface = onnx.load(reference.onnx.path / MODEL_NAME), reference.interface.read()
    layout = FAMILIES[fault.model][fault.component].layout if fault.model in FAMILIES else {}
    spans = replace(interface, slices=dict(layout)).spans()
    what = fault.plant(Mutant(model, interface, spans))
    onnx.save(model, folder / MODEL_NAME)
    where = f"{fault.model} {fault.component}, {project.target.name}" + (f": {what}" if what else "")
    for step in (steps["metadata"], steps["prepare"], steps["compile"]):
        paths = {name: str(folder) if path == reference.onnx.location else path for name, path in step.inputs.items()}
        if cause := build.update(Step(step.name, relocated(step.params, paths | step.outputs))).cause:
            return FaultResult(fault.kind, f"{where}, which did not compile ({cause})", np.inf, None)
    cause = build.update(replace(steps["validate"], diagnosis=None)).cause
    tolerance = ParityTolerance.of(
        records.decode(Toolchain, project.toolchains[Uses.DEVICE]), OwnTolerance(), {interface.main_output: interface}
    )
    if (fault.model, fault.component) not in unseen:
        unseen[fault.model, fault.component] = _unseen(reference)
    effect = _effect(Reference(folder), tolerance.judged(unseen[fault.model, fault.component]), tolerance)
    if cause and (check := check_in(cause)):
        return FaultResult(fault.kind, where, effect, check)
    return FaultResult(fault.kind, f"{where}, which failed otherwise ({cause})" if cause else where, effect, None)


def _unseen(params: NetworkReference) -> list[Expected]:
    """Samples of another seed, and the selftest's inputs, which are drawn in another way."""
    vision, signature, interface = params.vision, params.signature.read(), params.interface.read()
    features = making.features_of(vision.interface.read(), expected.read(vision.expected.path)) if vision else None
    reference = Reference(params.onnx.path)
    made = making.for_network(reference, interface, signature, not params.driving, {}, features, _UNSEEN_SEED)
    return [*made.samples, *(replace(each, inputs=samples.sample(signature)) for each in made.selftest)]


def _effect(faulty: Reference, unseen: Sequence[Expected], tolerance: ParityTolerance) -> float:
    effect = 0.0
    for sample in unseen:
        outputs = faulty(sample.inputs)
        for name, allowed in tolerance.allowed(sample).items():
            moves = np.abs(outputs[name].astype(np.float64) - sample.outputs[name])
            moves[np.isnan(moves)] = np.inf
            effect = max(effect, float((moves / np.maximum(allowed, np.float64(1e-200))).max()))
    return effect
