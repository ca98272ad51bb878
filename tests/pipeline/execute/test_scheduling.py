"""What runs beside what."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from modelkiln_runtime.format.devices import is_shared
from pipeline.cache.local import StepCache
from pipeline.execute.local import gpus_of
from pipeline.execute.scheduling import Capacity, Gpus
from pipeline.registry.load import load
from pipeline.target.fork_servers import ForkServers
from pipeline.target.target import Target
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.kiln import Kiln
from tests.support.processes import wait_until
from tests.support.small_onnx import write_dense


@pytest.fixture(scope="module")
def gated(tmp_path_factory, shared_cache):
    """The compiles of `one` and `two` wait for a gate that never opens. That of `timed` waits until one is there."""
    kiln = Kiln(tmp_path_factory.mktemp("gated"), shared_cache)
    for width, (name, output) in enumerate({"one": "waits", "two": "waits", "timed": "follows"}.items(), 8):
        write_dense(kiln.folder / f"{name}.onnx", output=output, width=width)
    fork = vendor_tinygrad(kiln.folder / "fork")
    cpu = {"tinygrad": str(fork), "optimize": False, "env": {"GATE": str(kiln.folder / "gate")}}
    emulated = {"DEV": "PYTHON", "GATED_OUTPUT": "y"}  # the probe's, which would take minutes on this device
    targets = {"cpu": cpu, "emulated": {"extends": "cpu", "env": emulated}}
    kiln.registry({name: {"onnx": f"{name}.onnx"} for name in ("one", "two", "timed")}, targets=targets)
    kiln.run("prepare", "probe", "target=cpu")
    kiln.run("prepare", "target=emulated")
    return kiln


def test_the_earliest_step_that_fits_runs_next():
    capacity, order = Capacity(2, 1 << 30), []

    def run(rank, size):
        with capacity.reserved(size, rank):
            order.append(rank)

    with ThreadPoolExecutor(4) as pool, capacity.reserved(0):
        with capacity.reserved(0):
            runs = [pool.submit(run, *each) for each in ((3, 0), (0, 1 << 31), (1, 0), (2, 0))]
            wait_until(lambda: len(capacity._waiting) == len(runs))
        runs[0].result()
    assert order == [1, 2, 3, 0]


def run_until(kiln, sign, *arguments, stages=1, **env):
    """Interrupts the build once so many stages have marked that file, and returns its events."""
    (marked := kiln.folder / sign).write_text("")
    with kiln.start("progress=json", *arguments, **env) as build:
        try:
            wait_until(lambda: len(set(marked.read_text().split())) >= stages)
        finally:
            build.terminate()
        return build.communicate()[0]


@pytest.mark.parametrize(
    ("arguments", "memory", "started"),
    [("-n2", "100000", 2), ("-n1", "100000", 1), ("-n2", "1", 1), ("-n2 target=emulated", "100000", 1)],
)
def test_steps_run_side_by_side_within_the_jobs_and_the_memory_but_not_on_a_device(gated, arguments, memory, started):
    tasks = ("compile:one", "compile:two")
    events = run_until(gated, "gate.reached", *arguments.split(), *tasks, stages=started, MODELKILN_MEMORY_MIB=memory)
    assert events.count('"event": "started"') == started


def test_other_steps_are_paused_while_a_unit_is_timed(gated):
    (gated.folder / "gate.reached").write_text("")
    events = run_until(gated, "gate.resumed", "-n2", "compile:one", "validate:timed")
    assert '"task": "validate:timed:network"' in events


def test_only_a_cuda_gpu_is_shared_and_not_while_tinygrad_searches(kiln):
    targets = {"searching": {"extends": "cuda", "env": {"JITBEAM": 2}}}
    registry = load(kiln.registry({}, targets=targets).folder)
    found = [Target.of(registry, name) for name in ("cuda", "searching", "qcom", "amd-egpu", "opencl", "metal")]
    assert [target.name for target in found if is_shared(target.gpus, target.env)] == ["cuda"]


def test_steps_that_share_a_gpu_hold_one_claim_on_it_until_the_last_has_ended():
    seen, together = [], threading.Barrier(3, timeout=120)

    @contextlib.contextmanager
    def claim():
        seen.append("claimed")
        yield
        seen.append("freed")

    def step(_):
        with gpus.used(0):
            together.wait()
            seen.append("ran")

    gpus = Gpus(True, claim, ForkServers())
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(step, range(3)))
    assert seen == ["claimed", "ran", "ran", "ran", "freed"]


def test_a_build_says_that_it_waits_for_anothers_gpu(tmp_path):
    project = SimpleNamespace(target=SimpleNamespace(gpus=["CUDA"], env={}), cache=StepCache(tmp_path))
    said = []

    def use():
        with contextlib.closing(gpus_of(project, ForkServers(), said.append)) as gpus, gpus.used(0):
            said.append("used")

    with project.cache.holding(f"CUDA-{os.environ.get('CUDA_VISIBLE_DEVICES', '0').split(',')[0]}"):
        (thread := threading.Thread(target=use)).start()
        wait_until(lambda: said)
    thread.join()
    assert "another build is using the CUDA device" in said[0] and said[1:] == ["used"]
