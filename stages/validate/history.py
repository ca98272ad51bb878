"""Checks that a fused model's queues hold the right rows, and that its networks read the right ones."""

import numpy as np

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.signature import HOST, IMAGE_QUEUES, PREVIOUS, Argument, fused_signature
from modelkiln_runtime.run import buffers, samples
from modelkiln_runtime.run.draws import Draws
from stages.process.channel import channel
from stages.reference.expected import Arrays, Expectations
from stages.reference.history import History
from stages.validate.arguments import Arguments
from stages.validate.checks import UnitChecks

_PAST_THE_WRAP = 8


def check_queues(checks: UnitChecks, wiring: Wiring) -> None:
    """Drives from rest for longer than the longest queue, beside a history that is given the unit's own features.

    At the start, and around where the queues first fill, each must equal that history exactly.
    """
    slots, signature, random = checks.unit.slots, checks.signature, Draws(0)
    history, plain, arguments = History.of(wiring), fused_signature(wiring), Arguments(signature, wiring)
    queues = [queue for queue in wiring.queues if queue.name in slots]  # a fork's warp may keep the others
    past, held = history.past, [*(queue.name for queue in queues), *wiring.states]
    for name in held:
        slots[name].clear()
    longest = max((max(slots[name].spec.shape[:2]) for name in held), default=1)
    frames = longest + _PAST_THE_WRAP
    for frame in range(frames):
        channel.progress(frame, frames, "frames")
        warped = samples.plausible("warped", plain.arguments["warped"], random)
        parts = {
            name: samples.plausible(name, Argument((size,), "float32", HOST), random)
            for name, size in (signature.packed or plain.packed).items()
        }
        if PREVIOUS in parts:
            parts[PREVIOUS] = past["features"][-1] if past["features"] else np.zeros_like(parts[PREVIOUS])
        images = {
            name: samples.plausible(name, spec, random)
            for name, spec in signature.arguments.items()
            if name in IMAGE_QUEUES.values()
        }
        results = checks.run(arguments({"warped": warped} | images | parts))
        past["road"].append(warped[0])
        past["wide"].append(warped[1])
        past["pulse"].append(parts.get(wiring.desire or "", np.zeros(0)))
        features = next(iter(results.values())).reshape(-1)[slice(*wiring.features or (0, 0))]
        if PREVIOUS not in parts:
            past["features"].append(features)
        if frame in (0, wiring.frame_skip + 1, longest // 2, longest - 1, longest, frames - 1):
            for queue in queues:
                _check_queue(queue.name, buffers.read(slots[queue.name].tensor), history.queue(queue.feeds), frame)
        if PREVIOUS in parts:  # the caller holds the newest features, so they were not in the queue yet
            past["features"].append(features)


def _check_queue(name: str, actual: samples.Array, rows: samples.Array, frame: int) -> None:
    if actual.shape != rows.shape:
        raise KilnError(f"history: {name} is {actual.shape}, and the model's inputs call for {rows.shape}")
    if not np.array_equal(actual, rows):
        raise KilnError(f"history: after frame {frame}, {name} does not hold the last {len(rows)} rows in order")


def check_rows_read(checks: UnitChecks, expectations: Expectations) -> None:
    """Checks that no queue is read one row off. Real features would hide that, since nearby frames' look alike.

    So the last sample's rows differ strongly, and the unit must lie nearer to its true outputs than to those of a
    history in which any series has slipped by a frame.
    """
    loud = expectations.samples[-1]
    actual = checks.answer(loud.inputs)
    for slip in expectations.slips:
        if _distance(actual, slip.outputs) < _distance(actual, loud.outputs) / 2:
            raise KilnError(f"history: the model gets {slip.label}")


def _distance(actual: Arrays, expected: Arrays) -> float:
    differences = [
        output.astype(np.float64).reshape(-1) - expected[name].reshape(-1) for name, output in actual.items()
    ]
    return float(np.linalg.norm(np.concatenate(differences)))
