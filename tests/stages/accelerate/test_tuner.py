"""How the search of our kernel options spends its time, by a clock that only the test moves."""

from types import SimpleNamespace

import pytest

from stages.accelerate import search, tuner
from stages.protocol.tune import Tune


@pytest.mark.parametrize(("lowering_s", "searches"), [(40, [10, 10]), (70, [0])])
def test_lowering_counts_against_the_time_though_one_kernel_is_always_searched(
    tmp_path, monkeypatch, lowering_s, searches
):
    spent = []

    def lower(function, arguments):
        spent.append(lowering_s)
        return [search.Kernel(digit * 16, "r", None, None, (), 1.0) for digit in "01"]

    def search_for(kernel, seconds):
        spent.append(seconds)
        return search.Winner(None, 1.0, 1.0)

    monkeypatch.setattr(tuner, "time", SimpleNamespace(monotonic=lambda: sum(spent)))
    monkeypatch.setattr(tuner, "_units", lambda params, tools: [(None, None)])
    monkeypatch.setattr(tuner, "Unit", lambda *_: SimpleNamespace(write=lambda sample: None, arguments={}))
    monkeypatch.setattr(tuner.samples, "sample", lambda *_: {})
    monkeypatch.setattr(search, "kernels_of", lower)
    monkeypatch.setattr(search, "search", search_for)
    tuner.tune(Tune({}, (), str(tmp_path / "tuning.txt"), "cpu", 60, None), SimpleNamespace(tools=None))
    assert spent[1:] == searches
