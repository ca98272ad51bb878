"""What runs beside what."""

import pytest

from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.kiln import Kiln
from tests.support.processes import wait_until
from tests.support.small_onnx import write_dense


@pytest.fixture(scope="module")
def gated(tmp_path_factory, shared_cache):
    """The compiles of `one` and `two` wait for a gate that never opens."""
    kiln = Kiln(tmp_path_factory.mktemp("gated"), shared_cache)
    for width, (name, output) in enumerate({"one": "waits", "two": "waits", "timed": "outputs"}.items(), 8):
        write_dense(kiln.folder / f"{name}.onnx", output=output, width=width)
    fork = vendor_tinygrad(kiln.folder / "fork")
    cpu = {"tinygrad": str(fork), "optimize": False, "env": {"GATE": str(kiln.folder / "gate")}}
    targets = {"cpu": cpu, "emulated": {"extends": "cpu", "env": {"DEV": "PYTHON"}}}
    kiln.registry({name: {"onnx": f"{name}.onnx"} for name in ("one", "two", "timed")}, targets=targets)
    for target in targets:
        kiln.run("metadata", f"target={target}")
    return kiln


def run_until(kiln, sign, *arguments, **env):
    """Interrupts the build once a stage has left that file, and returns its events."""
    (kiln.folder / sign).unlink(missing_ok=True)
    with kiln.start("progress=json", *arguments, **env) as build:
        try:
            wait_until((kiln.folder / sign).exists)
        finally:
            build.terminate()
        return build.communicate()[0]


@pytest.mark.parametrize(
    ("arguments", "memory", "started"),
    [("-n2", "100000", 2), ("-n1", "100000", 1), ("-n2", "1", 1), ("-n2 target=emulated", "100000", 1)],
)
def test_steps_run_side_by_side_within_the_jobs_and_the_memory_but_not_on_a_device(gated, arguments, memory, started):
    tasks = ("compile:one", "compile:two")
    events = run_until(gated, "gate.reached", *arguments.split(), *tasks, MODELKILN_MEMORY_MIB=memory)
    assert events.count('"event": "started"') == started


def test_other_steps_are_paused_while_a_unit_is_timed(gated):
    events = run_until(gated, "gate.resumed", "-n2", "compile:one", "validate:timed")
    assert '"task": "validate:timed:network"' in events
