"""After changes that keep files' sizes and times, or that lie behind links, a build gives what a clean one does."""

import compileall
import os
import pickle
import shutil
import subprocess
import sys

import pytest

from modelkiln_runtime.errors import KilnError
from pipeline.state.code import refuse_old_bytecode
from stages.process import boot
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.kiln import ROOT, Kiln
from tests.support.small_onnx import write_dense, write_graph

FORK = """
import os as _os, subprocess as _subprocess
from tinygrad.device import Compiler as _Compiler
from tinygrad.nn.onnx import OnnxRunner as _Runner
_call = _Runner.__call__
_Runner.__call__ = lambda self, *args: {name: value * 1.0000001 for name, value in _call(self, *args).items()}
def _compile(self, source, theirs=_Compiler.compile_cached):
  if "aligned(1)," in source and _os.path.exists(_os.environ["KILL_CLANG"]):
    _subprocess.check_output(["sh", "-c", "kill -9 $$"])
  return theirs(self, source)
_Compiler.compile_cached = _compile
"""
FORMAT = """
    from dataclasses import dataclass

    from fork_constants import ABI
    from stages.export.format import Jit, Pickle, PickleExport


    @dataclass(frozen=True)
    class FORMAT(PickleExport):
        def units(self, components, warps):
            return components

        def files(self, subject):
            return {"mine.pkl": Pickle({"run": Jit("network")}), "abi.pkl": Pickle(ABI)}
"""


def edit_in_secret(path, old, new):
    """Leaves the old bytecode beside it, which Python would trust."""
    assert compileall.compile_file(path, quiet=1)
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.mark.slow
def test_links_bytecode_plugins_and_a_passing_fault(cold_kiln, tmp_path):
    kiln = cold_kiln.write("site/my_format.py", FORMAT).write("site/fork_constants.py", "ABI = 1")
    kiln.write("site/mine-1.dist-info/METADATA", "Name: mine\nVersion: 1\n")
    kiln.write("site/mine-1.dist-info/entry_points.txt", "[modelkiln.formats]\nmine = my_format\n")
    kiln.env = {"PYTHONPATH": f"{ROOT}:{kiln.folder / 'site'}"}
    for seed in (0, 1):
        write_dense(kiln.folder / f"weights/{seed}/m.onnx", seed)
    (link := kiln.folder / "current").symlink_to("weights/0")
    fork, fault = vendor_tinygrad(tmp_path / "fork", FORK), tmp_path / "kill"
    target = {"tinygrad": str(fork), "env": {"KILL_CLANG": str(fault)}}
    kiln.registry({"m": {"onnx": "current/m.onnx", "exports": "mine"}}, targets={"cpu": target}).run()
    assert not (fork / "tinygrad/__pycache__").exists()

    link.unlink()
    link.symlink_to("weights/1")
    edit_in_secret(kiln.folder / "site/fork_constants.py", "1", "2")
    assert {"compile:m:network", "bundle:m:mine"} <= kiln.run().built
    assert pickle.loads(kiln.released("m")["mine/abi.pkl"]) == 2

    edit_in_secret(fork / "tinygrad/__init__.py", "1.0000001", "1.0000002")
    fault.touch()
    assert "the next build runs this step again" in " ".join(kiln.run("compile").output.split())
    fault.unlink()
    kiln.run()

    clean = Kiln(tmp_path / "clean", tmp_path / "clean cache")
    unwanted = shutil.ignore_patterns("artifacts", "__pycache__")
    shutil.copytree(kiln.folder, clean.folder, ignore=unwanted, dirs_exist_ok=True)
    shutil.rmtree(fork / "tinygrad/__pycache__")
    clean.run(PYTHONPATH=f"{ROOT}:{clean.folder / 'site'}")
    assert kiln.released("m") == clean.released("m")


def test_damaged_bytecode_is_made_again_and_none_lies_beside_the_source(tmp_path):
    (source := tmp_path / "tinygrad.py").write_text("print(1, __file__)")
    script = "import runpy; runpy.run_path(%r)['keep_bytecode_in']('kept'); import tinygrad"

    def run():
        command = [sys.executable, "-B", "-c", script % boot.__file__]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split()

    assert run() == ["1", str(source)] and not (tmp_path / "__pycache__").exists()
    (kept,) = (tmp_path / "kept").iterdir()
    kept.write_bytes((good := kept.read_bytes())[:-20] + bytes(20))
    assert run()[0] == "1" and kept.read_bytes() == good
    edit_in_secret(source, "1", "2")
    assert run()[0] == "2"


def test_the_pipeline_makes_no_key_while_its_own_bytecode_is_old(tmp_path):
    for name in ("launch.py", "untouched.py"):
        (tmp_path / name).write_text("SEED = 0")
    edit_in_secret(tmp_path / "untouched.py", "0", "0")
    edit_in_secret(tmp_path / "launch.py", "0", "1")
    with pytest.raises(KilnError, match=r"launch.*older than its source"):
        refuse_old_bytecode(str(tmp_path), ["untouched.py", "launch.py"])
    refuse_old_bytecode(str(tmp_path), ["untouched.py", "launch.py"])


def test_a_restored_step_repeats_its_warning(kiln):
    write_graph(kiln.folder / "m.onnx", "open (float[1,N] x) => (float[1,N] y) { y = Relu(x) }")
    kiln.registry({"m": {"onnx": "m.onnx"}}).run("metadata:m:network")
    shutil.rmtree(kiln.folder / "artifacts")
    result = kiln.run("metadata:m:network")
    assert "metadata:m:network" in result.restored and "give its sides" in " ".join(result.output.split())


def test_a_tuning_file_that_is_a_link_to_nothing_is_refused(kiln):
    (kiln.folder / "tuning.txt").symlink_to("unmounted/tuning.txt")
    assert "is a link to a file that is not there" in kiln.registry({"m": {"onnx": "m.onnx"}}).fail().output
