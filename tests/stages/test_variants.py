"""`tune` where it tries whole variants: how it judges them, what it stores, and how builds use that."""

import contextlib
import itertools
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pipeline.execute.executors import Executors
from pipeline.execute.job import Job, scratch_folder
from pipeline.execute.tuning import Timings, compare
from pipeline.project import Project
from pipeline.registry.load import load
from pipeline.variables import Variables
from stages.protocol import tuning_file
from stages.protocol.capabilities import PROVIDERS
from stages.protocol.failures import StageFailed
from stages.protocol.tune import VariantTime
from stages.protocol.variant import GraphVariant, KernelVariant, Variant
from tests.stages.test_tuning import KEY, OTHER_KEY, SUBJECT, artifact, one_layer
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.kiln import TINY

# The kernel of a layer of these widths first counts for many times as long as a call takes, even on a busy machine.
# With SPLIT_REDUCEOP=0 it does as its name says, though the first compile of the faster one is killed.
FASTER, WRONG, HANGS = 8, 24, 40
PLANTED = f"""
import os as _os, re as _re, time as _time
from tinygrad.renderer.cstyle import ClangRenderer as _Clang
def _render(self, *arguments, theirs=_Clang.render):
    source = theirs(self, *arguments)
    if not (found := _re.search(r"data0_([0-9]+),.*data1_192,.*\\) *{{", source)):
        return source
    start, width = "for (volatile int i = 0; i < 12345678; i++);", int(found[1]) // 12
    if _os.environ.get("SPLIT_REDUCEOP") == "0":
        if width == {FASTER} and not _os.path.exists(mark := _os.path.dirname(__file__) + ".killed"):
            open(mark, "w").close()
            _os.kill(_os.getpid(), 9)
        _time.sleep(3600 * (width == {HANGS}))
        start = "return;" if width == {WRONG} else ""
    return source.replace(found[0], found[0] + start)
_Clang.render = _render
"""


def timings(*ms, kernels=None):
    times = itertools.cycle(ms)
    return Timings(lambda: VariantTime(next(times), kernels))


@pytest.mark.parametrize(
    ("best", "other", "wins"),
    [
        ((10, 10.1), (9, 9.1), True),
        ((10, 30), (9, 12, 9, 9, 9), True),  # one disturbed round is forgiven
        ((10,), (9.8,), False),
        ((10,), (7, 10, 10, 10), False),  # one lucky round
        ((30, 30, 10, 30, 30), (11,), False),  # a busy spell that hit only the best
    ],
)
def test_a_variant_must_win_beyond_the_noise(best, other, wins):
    assert compare(timings(*best), timings(*other))[0] == wins


def test_equal_kernels_never_win_and_earlier_times_of_the_best_count():
    assert compare(timings(10, kernels="a"), timings(5, kernels="a")) == (False, "it gives the same kernels")
    (best := timings(30)).ms.append(10)
    assert not compare(best, timings(11))[0]


def test_the_lines_of_a_subject_add_up_to_its_variant(tmp_path):
    (path := tmp_path / "tuning.txt").write_bytes(f"\ufeffversion 1 # mine\r\ncpu {KEY} none".encode())
    results = [
        *("kept rewrites=all", "slower MV=0", "failed kernels=on", "kept TC_OPT=2"),
        *(f"found {'0' * 16} UPCAST:0:2", "failed search"),
        *(f"found {KEY} LOCAL:0:2", "slower search", f"found {OTHER_KEY} default", "kept search"),
        f"found {'1' * 16} UNROLL:0:4",
    ]
    for text in results:
        tuning_file.add_result(path, "cpu", SUBJECT, text, "a remark\nof two lines")
    assert path.read_bytes().startswith("\ufeffversion 2 # mine\r\n".encode())
    stored, kernels = tuning_file.read(path, "cpu"), KernelVariant(None, {"TC_OPT": "2"}, {KEY: "LOCAL:0:2"})
    assert stored.kernels == {KEY: "none"} and not tuning_file.read(path, "cuda").subjects
    assert stored.subjects[SUBJECT].variant == Variant(GraphVariant("all"), kernels)
    assert stored.subjects[SUBJECT].unproven == {"1" * 16: "UNROLL:0:4"}
    assert tuning_file.read(path, "cpu", takes_ours=False).subjects[SUBJECT].variant == Variant(kernels=kernels)


def test_the_time_that_a_step_waits_counts_towards_the_deadline(kiln, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE", str(kiln.cache))
    with Project(load(kiln.registry({"m": TINY}).folder), Variables()) as project, scratch_folder(project) as folder:
        job = Job.of(project, step := project.plan.steps["fetch:m:network"], project.key(step), folder)
        clock = SimpleNamespace(monotonic=lambda: 0)
        monkeypatch.setattr("pipeline.execute.job.time", clock)
        job = replace(job, deadline=1000, started=lambda: setattr(clock, "monotonic", lambda: 1000))
        with contextlib.closing(Executors(project, 1, print)) as executors, pytest.raises(StageFailed, match="running"):
            executors.here.execute(job)


def planted(kiln, models):
    """It has no capability, and only one variant to try."""
    vendor_tinygrad(kiln.folder / "fork", PLANTED)
    env = {"MODELKILN_WITHOUT": ",".join(PROVIDERS)}
    return kiln.registry(models, targets={"cpu": {"tinygrad": "fork", "optimize": False, "env": env}})


def results(kiln):
    return re.findall(r"@\w+ (.*?)  #", (kiln.folder / "tuning.txt").read_text())


@pytest.mark.slow
def test_a_kept_variant_serves_the_models_of_its_architecture_and_no_other(cold_kiln):
    kiln = cold_kiln
    models = {"a": one_layer(kiln, "a", FASTER), "twin": one_layer(kiln, "twin", FASTER, 1)}
    models["b"] = one_layer(kiln, "b", WRONG)
    planted(kiln, models).run("compile:twin", "compile:b")
    result = kiln.run("compile:a", "tune:a")
    assert "times as fast as before; all variants are in" in result.output and "compile:a:network" in result.restored
    assert b"12345678" not in artifact(kiln, "a")
    assert "trying" not in kiln.run("tune:twin").output
    assert results(kiln) == ["late SPLIT_REDUCEOP=0", "kept SPLIT_REDUCEOP=0"]

    result = kiln.run("compile")
    assert {task for task in result.ran if task.startswith("compile")} == {"compile:twin:network"}
    assert [b"12345678" in artifact(kiln, name) for name in models] == [False, False, True]

    kiln.write("tuning.txt", re.sub(r"@\w+", "@00000000", (kiln.folder / "tuning.txt").read_text()))
    assert "tuned under another tinygrad" in kiln.run("compile:twin").output
    assert b"12345678" in artifact(kiln, "twin")


@pytest.mark.slow
def test_a_faster_variant_that_is_wrong_is_not_kept(kiln):
    result = planted(kiln, {"a": one_layer(kiln, "a", WRONG)}).run("tune:a")
    assert results(kiln) == ["failed SPLIT_REDUCEOP=0"] and "nothing new was faster" in result.output
    kiln.run("validate:a")


# However long the machine took to get there, the variant's trial begins with three seconds left.
NEARLY_OUT_OF_TIME = """
import time, types
from pipeline import cli
from pipeline.execute import tuning

def judge(self, *trials, whole=tuning._Tuning._judge):
    skipped = self._left() - 3
    tuning.time = types.SimpleNamespace(monotonic=lambda: time.monotonic() + skipped)
    return whole(self, *trials)

tuning._Tuning._judge = judge
assert cli.main(["tune:a"]) == 0
"""


@pytest.mark.slow
def test_a_variant_that_hangs_is_ended_when_the_time_is_up(kiln):
    planted(kiln, {"a": one_layer(kiln, "a", HANGS)})
    assert "run it again to go on" in kiln.python(NEARLY_OUT_OF_TIME)
    assert results(kiln) == ["late SPLIT_REDUCEOP=0"]
