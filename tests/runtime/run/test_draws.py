"""The selftest's inputs do not depend on NumPy's `Generator`, whose numbers may change."""

import hashlib
import random

import numpy as np

from modelkiln_runtime.format.signature import HOST, Argument, Signature, warp_signature
from modelkiln_runtime.run import samples
from modelkiln_runtime.run.draws import Draws

DTYPES = {"img": "uint8", "mask": "int64", "ids": "int64", "traffic_convention": "float32", "desire": "float32"}
ARGUMENTS = {name: Argument((3, 11), dtype, HOST, 30522 if name == "ids" else None) for name, dtype in DTYPES.items()}


def test_any_series_of_draws_is_that_of_the_pinned_numpy():
    chance = random.Random(0)
    for seed in range(50):
        ours, theirs = Draws(seed), np.random.default_rng(seed)
        for _ in range(12):
            count, small = chance.choice([0, 1, 2, 3, 97, 1000]), chance.choice([1, 2, 64, 129, 192, 256])
            bound = chance.choice([1, 2, 3, 30522, 3 << 30])
            match chance.randrange(3):
                case 0:
                    found, expected = ours.fractions(count), theirs.random(count)
                case 1:
                    found, expected = ours.below(bound, count), theirs.integers(0, bound, count)
                case 2:
                    found, expected = ours.bytes_below(small, count), theirs.integers(0, small, count, np.uint8)
            assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())


def test_the_selftests_inputs_are_those_of_the_first_release_with_no_generator(monkeypatch):
    for name in ("default_rng", "Generator"):
        monkeypatch.setattr(np.random, name, None)
    network = Signature("network", ARGUMENTS | {"x": Argument((5,), "float32", HOST)}, {})
    digests = [
        samples.digest(samples.sample(each)) for each in (network, warp_signature("driving_warp", (64, 48), (16, 8)))
    ]
    assert hashlib.sha256("".join(digests).encode()).hexdigest()[:16] == "5144f3f7344a6d1f"
