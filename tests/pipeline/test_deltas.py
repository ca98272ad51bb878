"""A delta gives back its file exactly, or says that it cannot."""

import hashlib
import random

import pytest

from pipeline import deltas


def delta_between(folder, base, whole):
    (folder / "base").write_bytes(base)
    (folder / "whole").write_bytes(whole)
    with deltas.Base(f"{folder}/base", "") as index:
        return index.delta_of(f"{folder}/whole", hashlib.sha256(whole).hexdigest())


@pytest.mark.parametrize("seed", range(10))
def test_weights_in_another_order_and_among_other_bytes_are_found(tmp_path, seed):
    draw = random.Random(seed)
    weights = [draw.randbytes(draw.randrange(20_000, 90_000)) for _ in range(12)] + [bytes(9000), b"tiny"]
    base, whole = (
        b"".join(draw.randbytes(draw.randrange(300)) + each for each in draw.sample(weights, len(weights)))
        for _ in "ab"
    )
    delta_between(tmp_path, base, whole).write(path := f"{tmp_path}/delta")
    delta = deltas.read(path)
    assert len(delta.rest) < 15_000 and deltas.whole_size(path) == len(whole)
    assert delta.expand(delta.base_of(path), f"{tmp_path}/again") and (tmp_path / "again").read_bytes() == whole
    (tmp_path / "base").write_bytes(base[::-1])
    assert not delta.expand(delta.base_of(path), f"{tmp_path}/again")


def test_unrelated_files_have_no_delta_and_a_damaged_one_is_none(tmp_path):
    first, second = (random.Random(seed).randbytes(100_000) for seed in (1, 2))
    assert delta_between(tmp_path, first, second) is None
    delta_between(tmp_path, first, b"head" + first).write(path := tmp_path / "delta")
    path.write_bytes(path.read_bytes().replace(b"head", b"tail"))
    assert deltas.read(path) is None
