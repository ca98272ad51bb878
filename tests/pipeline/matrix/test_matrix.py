"""`modelkiln matrix`, and through it the whole range of tinygrads."""

import json
import re

import pytest

from tests.support import imitations, trees
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.kiln import TINY
from tests.support.ssh_device import shortening_on_its_device

FLOOR = "is older than the oldest that modelkiln works with, commit d2bb1bcb of August 2025"

# Validation meets neither: outside a build a borrowed frame is lost, and a pickle holds the time.
UNSEEN_FAULTS = """
import sys as _sys, time as _time
import numpy as _numpy
from tinygrad.engine import jit as _jit
if "stages.process.fork_server" not in _sys.modules:
  Tensor.from_blob = staticmethod(lambda ptr, shape, dtype, device: Tensor(_numpy.zeros(shape, "u1"), device).realize())
_reduce = _jit.CapturedJit.__reduce__
_jit.CapturedJit.__reduce__ = lambda self: (*_reduce(self), {"made": _time.time()})
"""


def problems_of(kiln, tree, status):
    result = shortening_on_its_device(kiln).attempt("matrix", tree, "--json")
    assert result.status == status, result.output
    (row,) = json.loads(result.output)["trees"]
    return row["problems"]


@pytest.mark.slow
@pytest.mark.parametrize("name", trees.NAMES)
def test_every_tinygrad_releases_runs_relinks_and_repeats(kiln, tmp_path, name, pytestconfig):
    if name not in ("0.11.0", "0.13.0", "bytes-only") and not pytestconfig.getoption("--all-cases"):
        pytest.skip("one tree of each generation is enough, unless --all-cases is given")
    problems = problems_of(kiln, trees.tree(name, tmp_path), 0)
    assert problems == dict.fromkeys(["release", "runtime", "relinking", "kernel cache", "repeatable"])


@pytest.mark.slow
def test_each_check_finds_its_own_fault(kiln, tmp_path):
    moved = {name: f"{name}_moved" for name in ("_to_python_const", "lower_and_compile", "do_to_program")}
    imitations.append(imitations.copy_renaming(tmp_path / "fork", moved) / "__init__.py", UNSEEN_FAULTS)
    problems = problems_of(kiln, tmp_path / "fork", 1)
    assert problems["release"] is None
    assert "warps frame 0 wrongly" in problems["runtime"]
    assert "has no onnx.to_python_const" in problems["relinking"]
    assert "has no get_program" in problems["kernel cache"]
    assert "gave other bytes" in problems["repeatable"]


@pytest.fixture
def too_old(tmp_path):
    (package := tmp_path / "old/tinygrad").mkdir(parents=True)
    (package / "__init__.py").write_text("Tensor = Device = helpers = None\n")
    return package.parent


def test_a_tree_below_the_floor_gets_one_sentence(kiln, too_old):
    result = kiln.fail("matrix", too_old)
    assert result.output.splitlines()[1].split()[1:] == ["no", "-", "-", "-", "-"]
    assert result.output.count(FLOOR) == 1
    kiln.registry({"m": {"onnx": {"synthetic": "split"}}}, targets={"cpu": {"tinygrad": str(too_old)}})
    assert kiln.fail().output.count(FLOOR) == 1
    assert FLOOR in kiln.run("doctor", "target=cpu").output.splitlines()[0]


def test_the_runtime_names_the_floor_too(kiln, too_old):
    kiln.registry({"m": TINY}).run()
    script = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import modelkiln_runtime
        try:
            modelkiln_runtime.load(sys.argv[2])
        except modelkiln_runtime.ReleaseError as error:
            print(error)
    """
    assert FLOOR in kiln.python(script, too_old, kiln.release("m"))


@pytest.mark.parametrize(
    ("addition", "said"),
    [
        ("Tensor.realize = lambda *_, **__: 1 / 0", "tinygrad failed at __init__.py:"),
        ("del TinyJit", "tinygrad is not as modelkiln expects (ImportError: cannot import name 'TinyJit'"),
    ],
)
def test_a_tree_that_breaks_is_named_with_what_to_try(kiln, addition, said):
    fork = vendor_tinygrad(kiln.folder / "fork", addition)
    output = kiln.registry({"m": TINY}, targets={"cpu": {"tinygrad": "fork"}}).fail().output
    assert said in output
    assert f"run `modelkiln matrix {fork}`" in output


def test_a_tree_that_fails_only_on_a_device_fails(kiln):
    fork = vendor_tinygrad(kiln.folder / "fork", "if '/device-' in __file__: del TinyJit")
    assert "cannot import name 'TinyJit'" in problems_of(kiln, fork, 1)["release"]


@pytest.mark.slow
def test_a_problem_has_the_failed_step_and_its_whole_cause(kiln):
    fork = vendor_tinygrad(kiln.folder / "fork", "Tensor.realize = lambda *_, **__: 1 / 0")
    problem = problems_of(kiln, fork, 1)["release"]
    assert re.fullmatch(r"compile:\S+ failed: tinygrad failed at .*ZeroDivisionError.*modelkiln matrix \S+`", problem)
