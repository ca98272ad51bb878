"""Makes the samples and expected outputs that a network or a fused model is checked against."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.interface import Interface
from modelkiln_runtime.format.signature import Signature, fused_signature
from modelkiln_runtime.run import samples
from modelkiln_runtime.run.samples import Array
from stages.reference import cores, untouched
from stages.reference.branches import Branches
from stages.reference.coverage import Watch
from stages.reference.expected import Arrays, Expectations, Expected, Response, Slip
from stages.reference.footage import FootageSamples
from stages.reference.fused import FusedModelReference, unpacked, unpacked_arguments
from stages.reference.inputs import Inputs, Ranges, Sample
from stages.reference.legs import settling_frames
from stages.reference.network import Reference
from stages.reference.noise import Jumps
from stages.reference.tolerance import NotFinite, ReferenceModel, expect

_SELFTEST = "the selftest's inputs"
_OWN_FEATURES = 4  # a model's own features are taken from this many samples
_LOUD = 4.0  # one sample's past features are this many times the size of real ones


def for_network(
    reference: Reference,
    interface: Interface,
    signature: Signature,
    plain: bool,
    ranges: Ranges | None = None,
    features: Array | None = None,
    seed: int = 0,
    footage: FootageSamples | None = None,
    watch: Watch | None = None,
    branches: Branches | None = None,
) -> Expectations:
    """Makes a network's expectations.

    A policy's inputs use `features` from its own vision model, since it may behave well only on those.
    """
    inputs = Inputs(signature.arguments, plain, ranges or {}, features, reference.largest_integer)
    states = _wide({} if plain else interface.states, interface)
    inputs = replace(inputs, keeps_digits=not reference.traits.half, states=states)
    state_of = {successor: name for name, successor in interface.states.items()}

    def step(given: Arrays) -> Arrays:
        return {state_of.get(name, name): value for name, value in reference(given).items()}

    inputs = inputs.with_clocks(step)
    if features is None and not plain and (span := _fed_back(interface)):
        inputs = _with_own_features(reference, inputs, interface.main_output, span, seed)
    drawn = inputs.samples(seed)
    drawn += [*inputs.settled(step, () if plain else interface.states, drawn, settling_frames(reference.traits.size))]
    drawn += footage(inputs, drawn) if footage else []
    drawn += branches.samples(inputs, drawn) if branches else []
    if watch:
        watch.begin(drawn)
    by_itself = cores.begun(partial(untouched.outputs, reference, drawn[0].inputs), reference.traits.size)
    try:
        made = _expectations(reference, inputs, drawn, samples.sample(signature))
    except NotFinite as error:
        origin = reference.origin_of_nan(error.sample.inputs, error.output)
        raise NotFinite(error.sample, error.output, f", beginning with {origin}") from None
    _check_shapes(reference, signature, made.samples)
    _check_integers(reference, signature, made.samples)
    untouched.check(reference, made.samples[0], by_itself())
    return made


def _wide(states: Iterable[str], interface: Interface) -> list[str]:
    """Those that can count for long. A unit takes the others as float32 too, and the graph rounds them."""
    return [name for name in states if not interface.inputs[name].dtype.endswith("float16")]


def _check_shapes(reference: Reference, signature: Signature, expected: list[Expected]) -> None:
    for sample in expected:
        for name, output in sample.outputs.items():
            if output.shape != (declared := signature.outputs[name].shape):
                raise KilnError(
                    f"the result of {reference.writer_of(name)} has the shape {list(output.shape)}, "
                    f"but the file says {list(declared)}: export the model again"
                )


def _check_integers(reference: Reference, signature: Signature, expected: list[Expected]) -> None:
    for sample in expected:
        for name, output in sample.outputs.items():
            if output.dtype.kind not in "iu" or signature.outputs[name].dtype != "float32":
                continue
            if len(rounded := output[output.astype(np.float32).astype(np.longdouble) != output]):
                raise KilnError(
                    f"with {sample.label}, the result of {reference.writer_of(name)} is {rounded[0]}, which float32 "
                    "cannot hold, and a network's only output is released as float32. Export the model with a "
                    "second output, so that each keeps its type, or narrow the inputs with `input_ranges`"
                )


def features_of(vision: Interface, expectations: Expectations) -> Array:
    span = vision.spans()["hidden_state"]
    return np.stack([each.outputs[vision.main_output].reshape(-1)[span] for each in expectations.samples])


def for_fused(
    references: Mapping[str, Reference],
    wiring: Wiring,
    ranges: Ranges,
    seed: int = 0,
    footage: FootageSamples | None = None,
) -> Expectations:
    model, signature = FusedModelReference(wiring, references), fused_signature(wiring)
    first, interface = next(iter(wiring.interfaces.items()))
    arguments = unpacked_arguments(signature)
    states = _wide(wiring.states, interface)
    inputs = Inputs(arguments, ranges=ranges, keeps_digits=not model.traits.half, states=states).with_clocks(model)
    if span := slice(*wiring.features) if wiring.features else _fed_back(interface):
        inputs = _with_own_features(model, inputs, first, span, seed)
    drawn = inputs.samples(seed)
    drawn += [*inputs.settled(model, wiring.states, drawn, settling_frames(model.traits.size))]
    drawn += footage(inputs, drawn) if footage else []
    for reference in references.values():
        drawn += Branches(reference, model.fed).samples(inputs, drawn)
    empty = {name: np.zeros_like(drawn[0].inputs[name]) for name in (*(q.name for q in wiring.queues), *wiring.states)}
    drawn.append(Sample("the first frame of a drive", drawn[6].inputs | empty))
    loud = {name: value * np.float32(_LOUD) for name, value in drawn[7].inputs.items() if name == "feat_q"}
    drawn[7:8], last = [], Sample("a loud past", drawn[7].inputs | loud)
    made = _expectations(model, inputs, [*drawn, last], unpacked(signature, samples.sample(signature)))
    return replace(made, slips=list(_slips(model, wiring, last.inputs)))


def _slips(model: FusedModelReference, wiring: Wiring, inputs: Arrays) -> Iterator[Slip]:
    runs = {
        f"{queue.feeds} one frame too {word}": partial(model, inputs, slip={str(model.series_of(queue.feeds)): late})
        for queue in wiring.queues
        for late, word in ((-1, "new"), (1, "old"))
    }
    for label, outputs in zip(runs, cores.results([*runs.values()], model.traits.size, "exact runs"), strict=True):
        yield Slip(label, {name: outputs[name] for name in wiring.interfaces})


def _fed_back(interface: Interface) -> slice | None:
    """Returns the slice of the output that is fed back as features, if the model feeds itself."""
    if "initial_state" in interface.inputs:
        return slice(-interface.inputs["initial_state"].size, None)
    takes_features = {"features_buffer", "state_feat_q"} & interface.inputs.keys()
    return interface.spans().get("hidden_state") if takes_features else None


def _with_own_features(model: ReferenceModel, inputs: Inputs, output: str, span: slice, seed: int) -> Inputs:
    """Gives `inputs` the features that the model itself makes at the start of a drive, when its past ones are zeros."""
    runs = [partial(model, each.inputs) for each in inputs.without_features().samples(seed)[:_OWN_FEATURES]]
    rows = [outputs[output] for outputs in cores.results(runs, model.traits.size, "exact runs")]
    return replace(
        inputs, features=np.nan_to_num(np.stack([row.reshape(-1)[span] for row in rows]), posinf=0, neginf=0)
    )


def _expectations(model: ReferenceModel, inputs: Inputs, drawn: list[Sample], selftest: Arrays) -> Expectations:
    changes = list(inputs.changes(drawn))  # they are begun first, for the cores that the samples leave idle
    runs = [cores.begun(partial(model, drawn[0].inputs | each.inputs), model.traits.size) for each in changes]
    expected = expect(model, [*drawn, Sample(_SELFTEST, selftest, optional=True)])
    judged = [each for each in expected if each.label != _SELFTEST]
    responses = [each for run in zip(changes, runs, strict=True) if (each := _response(model, judged[0], *run))]
    return Expectations(judged, responses, [], [replace(each, inputs={}) for each in expected[len(judged) :]])


def _response(model: ReferenceModel, base: Expected, change: Sample, run: Callable[[], Arrays]) -> Response | None:
    """Finds the outputs that a change clearly moves.

    A quarter of the tolerance is too little for parity to notice, but too much for rounding to hide.
    """
    try:
        outputs = run()
    except KilnError:  # the inputs of two samples need not fit together
        return None
    if not all(np.isfinite(output).all() for output in outputs.values()):
        return None
    share = 2 if model.traits.jumps is not Jumps.NONE else 0.25
    moves = {name: np.abs(output.astype(np.float64) - base.outputs[name]) for name, output in outputs.items()}
    moved = {
        precision: [name for name, move in moves.items() if (move > share * allowed[name]).any()]
        for precision, allowed in base.allowed.items()
    }
    return Response(change.label, change.inputs, moved) if any(moved.values()) else None
