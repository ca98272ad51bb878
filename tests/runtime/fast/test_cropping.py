"""A compiled warp reads nothing outside the crop that is uploaded for it."""

import numpy as np
import pytest

from modelkiln_runtime import load, nv12_layout, warp_matrix
from modelkiln_runtime.fast import cropping
from tests.support.echo_releases import LAYOUT

SIZE = (16, 8)


def matrices(count):
    """Near and far, partly outside the frame, mirrored, nearly at the horizon, and at any scale."""
    random = np.random.default_rng(0)
    for _ in range(count):
        matrix = np.eye(3)
        matrix[:2, :2] = random.normal(0, random.choice([0.3, 3, 20]), (2, 2))
        matrix[:2, 2] = random.uniform(-100, 450, 2)
        matrix[2, :2] = random.normal(0, random.choice([0, 0.01, 0.06]), 2)
        yield matrix * random.choice([1, 1, 1, -1, 1e-12, 1e12, 1e-40, 1e34])


@pytest.mark.parametrize(("margin", "is_enough"), [(cropping._MARGIN, True), (-2, False)])
def test_the_rest_of_a_frame_does_not_matter(echoes, monkeypatch, margin, is_enough):
    monkeypatch.setattr(cropping, "_MARGIN", margin)
    model, frame = load(echoes.release("split")), np.random.default_rng(0).integers(0, 256, LAYOUT.size, np.uint8)
    equal, shares = [], []
    for matrix in matrices(300):
        uploaded = ~frame
        for window in cropping.windows(matrix, LAYOUT, SIZE):
            cropping.as_rows(uploaded, LAYOUT)[window] = cropping.as_rows(frame, LAYOUT)[window]
        equal.append(np.array_equal(*model.warp(frame, uploaded, matrix, matrix)))
        shares.append((uploaded == frame).sum() / (1.5 * LAYOUT.width * LAYOUT.height))
    assert all(equal) == is_enough
    assert np.quantile(shares, 0.3) < 0.1 and max(shares) == 1


def test_a_comma_devices_frames_shrink_to_about_a_fifth():
    layout = nv12_layout(1928, 1208)
    rows, matrices = np.empty((2048, layout.stride)), [warp_matrix((1928, 1208), view) for view in ("road", "wide")]
    kept = [rows[window].size for matrix in matrices for window in cropping.windows(matrix, layout, (512, 256))]
    assert sum(kept) < 0.22 * 2 * layout.size
