"""Faults that show only in a process which lives as openpilot's do."""

import pytest

from modelkiln_runtime.check import neighbour
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.loading import checked_units

pytestmark = pytest.mark.slow
# Python runs this as the second process starts. Where its condition holds, a call is lost.
FAULT = """
import gc, os, threading, time
from modelkiln_runtime.run.unit import Unit
(driver := threading.Thread(target=threading.Event().wait, daemon=True)).start()
results = dict()
def call(self, tensors=None, sound=Unit.call):
    if not results or not ({}):
        results.update(sound(self, tensors))
    return results
Unit.call = call
"""


@pytest.fixture
def beside(echoes, tmp_path, monkeypatch, plain_tinygrad):
    def run(condition):
        (tmp_path / "sitecustomize.py").write_text(FAULT.format(condition))
        monkeypatch.syspath_prepend(tmp_path)
        with Release(echoes.release("split")) as release:
            units = checked_units(release, release.manifest.units)
            with neighbour.running(release, units):
                return "it ran"

    monkeypatch.setenv("CC", plain_tinygrad["CC"])
    return run


def test_an_honest_process_passes(beside):
    assert beside("False") == "it ran"


@pytest.mark.parametrize(
    "condition",
    [
        "not driver.is_alive()",
        "not gc.isenabled()",
        "len(os.sched_getaffinity(0)) == 1",
        "time.time() + 30 < time.time()",
        "time.time() > time.time() + 30",
    ],
)
def test_a_call_that_is_lost_in_such_a_process_is_caught(beside, condition):
    with pytest.raises(KilnError, match=r"a second process could not run .* the same input gives another output"):
        beside(condition)
