"""The probe: a tinygrad gets all that works under it, and what does not work is switched off alone."""

import ast
import json
import re
import shutil

import pytest

from stages.protocol.capabilities import PROVIDERS, Capability
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.imitations import append
from tests.support.kiln import ROOT
from tests.support.rebuilding import is_relinked
from tests.support.small_onnx import write_dense

NOTES_EACH_PROBE = """
import os as _os
from tinygrad.nn.onnx import OnnxRunner as _Runner
def _noting(self, inputs, call=_Runner.__call__):
  if "x" in self.graph_inputs and len(self.graph_nodes) == 8: open(_os.environ["PROBED"], "a").write(".")
  return call(self, inputs)
_Runner.__call__ = _noting
"""
# The JIT runs its one-time calls itself, before anybody can hold them back. They so work on no weights at all.
PRUNES_IN_PRIVATE = """
import types as _types
from tinygrad.engine import jit as _jit
_call = _jit._TinyJit.__call__
def _privately(self, *args, _prune=_jit.prune_linear, **kwargs):
  theirs, _jit.prune_linear = _jit.prune_linear, _prune
  try: return _call(self, *args, **kwargs)
  finally: _jit.prune_linear = theirs
_jit._TinyJit.__call__ = _privately
"""
# Only a cache that trusts `key` mixes kernels up.
KERNELS_SHARE_A_KEY = """
from tinygrad import codegen as _codegen
from tinygrad.engine import realize as _realize
from tinygrad.uop.ops import UOp as _UOp, KernelInfo as _KernelInfo
_key = _UOp.key
_UOp.key = property(lambda self: b"one" if isinstance(self.arg, _KernelInfo) else _key.__get__(self))
def _by_node(ast, renderer, theirs=_codegen.to_program_key): return (ast, *theirs(ast, renderer)[1:])
_codegen.to_program_key = _realize.to_program_key = _by_node
"""
MISCOMPILES_OUR_VECTORS = """
from tinygrad.device import Compiler as _Compiler
def _compile(self, source, theirs=_Compiler.compile_cached):
  return theirs(self, source.replace("(float)0.0)", "(float)1.0)") if "aligned(1)," in source else source)
_Compiler.compile_cached = _compile
"""
SHOWS_OTHER_MEMORY = """
from tinygrad.device import Buffer as _Buffer
def _view(self, allow_zero_copy=False, theirs=_Buffer.as_memoryview, **more):
  return memoryview(bytearray(self.nbytes)) if allow_zero_copy and self.device == "CPU" else theirs(self, **more)
_Buffer.as_memoryview = _view
"""
HIDES_BUFFER_NUMBERS = """
import copy as _copy
from tinygrad.uop.ops import UOp as _UOp
def _reduce(self, theirs=_UOp.__reduce__):
  kind, fields = theirs(self)
  return kind, (*fields[:3], _copy.copy(fields[3]), *fields[4:])
_UOp.__reduce__ = _reduce
"""
COUNTS_BUFFERS_ITSELF = """
import itertools as _itertools
def _new_buffer(device, size, dtype, num=None, theirs=_UOp.new_buffer, own=_itertools.count(1 << 20)):
  return theirs(device, size, dtype, next(own) if num is None else num)
_UOp.new_buffer = staticmethod(_new_buffer)
"""
NUMBERS_ITS_PATTERNS = """
import itertools as _itertools
from tinygrad.uop import upat as _upat
def _get_code(pattern, has_ctx, theirs=_upat._get_code, serial=_itertools.count()):
  return (found := theirs(pattern, has_ctx)) and (f"{found[0]}\\nserial = {next(serial)}", found[1])
_upat._get_code = _get_code
"""
STAMPS_AND_ALLOCATES = """
import os as _os
from tinygrad.engine.jit import CapturedJit as _Captured
def _reduce(self, theirs=_Captured.__reduce__):
  for node in self._linear.toposort():
    if node.op.name == "BUFFER" and node.device == "CPU": node.buffer.ensure_allocated()
  return *theirs(self), {"process": _os.getpid()}
_Captured.__reduce__ = _reduce
"""
BYSTANDERS = ("kernel repairs", "sptg", "kernel counts", "kernel times", "retargeting", "kernel search")


def two_models(kiln, addition, **env):
    for seed in (0, 1):
        write_dense(kiln.folder / f"m{seed}.onnx", seed)
    vendor_tinygrad(kiln.folder / "fork", addition)
    models = {f"m{seed}": {"onnx": f"m{seed}.onnx"} for seed in (0, 1)}
    return kiln.registry(models, targets={"cpu": {"tinygrad": "fork", "env": env}})


FOR_A_CPU = [each for each in Capability if each is not Capability.CUDA_KERNELS]


def disabled(kiln, model):
    return json.loads((kiln.build(model) / "records/probe.capabilities.json").read_text())["disabled"]


def reported_off(output):
    """Why, by capability."""
    lines = re.findall(r"(?:: |^ +)no ([a-z, ]+): (.*)", output, re.MULTILINE)
    return {name: why for names, why in lines for name in names.split(", ")}


def test_a_patched_tinygrad_has_everything_and_is_probed_once(kiln):
    two_models(kiln, NOTES_EACH_PROBE, PROBED=str(probed := kiln.folder / "probed"))
    assert not reported_off(kiln.run("validate:m0").output)
    once = probed.read_text()
    kiln.run("validate:m1")
    assert is_relinked(kiln, "m1")
    assert once and probed.read_text() == once


def test_doctor_lists_what_the_pinned_tinygrad_allows(kiln):
    native = kiln.run("doctor", "target=cpu").output.splitlines()[:3]
    assert native[1].strip() == f"has {', '.join(FOR_A_CPU)}"
    assert not reported_off("\n".join(native))


@pytest.mark.slow
def test_a_target_can_go_without_a_capability(kiln):
    write_dense(kiln.folder / "m.onnx")
    kiln.registry({"m": {"onnx": "m.onnx"}}, targets={"cpu": {"env": {"MODELKILN_WITHOUT": "relinking"}}})
    kiln.run()
    assert set(Capability) - {*kiln.manifest("m")["capabilities"]} >= {Capability.RELINKING}
    assert disabled(kiln, "m")[Capability.RELINKING] == "the target's MODELKILN_WITHOUT says so"
    shutil.rmtree(kiln.folder / "artifacts")
    assert Capability.RELINKING in reported_off((restoring := kiln.run("probe")).output) and not restoring.built
    later = kiln.run("compile")
    assert "probe:m" not in later.ran and later.output.count("no relinking: ") == 1
    kiln.registry({"m": {"onnx": "m.onnx"}}, targets={"cpu": {"env": {"MODELKILN_WITHOUT": "linking"}}})
    assert "names 'linking': choose among kernel repairs, binary cache" in kiln.fail("validate:m").output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (PRUNES_IN_PRIVATE, {Capability.RELINKING: "wrong values", Capability.NO_SCRATCH: "holds the memory"}),
        (KERNELS_SHARE_A_KEY, {Capability.KERNEL_CACHE: ""}),
        (MISCOMPILES_OUR_VECTORS, {Capability.KERNEL_OPTIONS: "wrong values", Capability.TUNING: "needs"}),
        (NUMBERS_ITS_PATTERNS, {Capability.QUICK_START: "look alike"}),
        (STAMPS_AND_ALLOCATES, {Capability.REPEATABLE: "different files", Capability.NO_SCRATCH: "holds the memory"}),
        (
            SHOWS_OTHER_MEMORY,
            {
                Capability.CANONICAL_PICKLES: "wrong values",
                Capability.RELINKING: "needs canonical pickles",
                Capability.NO_SCRATCH: "holds the memory",
            },
        ),
    ],
    ids=["relinking", "kernel cache", "kernel options", "quick start", "artifacts", "canonical pickles"],
)
def test_what_fails_is_switched_off_and_the_build_is_right(kiln, fault, expected):
    # A search among all capabilities takes seven trials. These cannot be at fault, and the first case has them on.
    spared = {} if fault is PRUNES_IN_PRIVATE else {"MODELKILN_WITHOUT": ", ".join(BYSTANDERS)}
    found = reported_off(two_models(kiln, fault, **spared).run("validate:m0", "validate:m1", "-n1").output)
    assert all(found.pop(name) for name in (BYSTANDERS if spared else ()))
    if Capability.RELINKING in expected:  # a plain capture leaves more of its process in the file
        found.pop(Capability.REPEATABLE, None)
    assert found.keys() == expected.keys()
    assert all(words in found[name] for name, words in expected.items()), found
    assert is_relinked(kiln, "m1") == (Capability.RELINKING not in expected)


@pytest.mark.slow
def test_a_tinygrad_whose_pickles_cannot_be_kept_apart_is_refused(kiln):
    result = two_models(kiln, HIDES_BUFFER_NUMBERS + COUNTS_BUFFERS_ITSELF).fail("compile:m0")
    assert "lets separate pickles share buffers" in result.output


@pytest.mark.slow
def test_units_that_share_buffers_though_the_probes_did_not_are_not_released(kiln):
    fault = """
import itertools as _itertools
from tinygrad.nn.onnx import OnnxRunner as _Runner
from tinygrad.uop.ops import UOp as _UOp
def _init(self, path, theirs=_Runner.__init__):
  theirs(self, path)
  if "x" not in self.graph_inputs: _UOp.unique_num = _itertools.count(1 << 20)
_Runner.__init__ = _init
"""
    vendor_tinygrad(kiln.folder / "fork", fault)
    targets = {"cpu": {"tinygrad": "fork", "env": {"MODELKILN_WITHOUT": "canonical pickles"}}}
    result = kiln.registry({"m": {"onnx": {"synthetic": "multi_policy"}, "cameras": []}}, targets=targets).fail()
    assert result.failed == {"validate:m:drive"}
    assert "is right alone, but computes differently once loaded with" in result.output
    assert not kiln.release("m").exists()


KILLS_CLANG_WHILE_ASKED = """
import os as _os, subprocess as _subprocess
from tinygrad.device import Compiler as _Compiler
def _compile(self, source, theirs=_Compiler.compile_cached):
  if _os.environ["KILLS"] in source and _os.path.exists(_os.environ["ASKED"]):
    _subprocess.check_output(["sh", "-c", "kill -9 $$"])
  return theirs(self, source)
_Compiler.compile_cached = _compile
"""


@pytest.mark.slow
def test_a_killed_compiler_switches_nothing_off_for_good(kiln):
    (asked := kiln.folder / "asked").touch()
    two_models(kiln, KILLS_CLANG_WHILE_ASKED, ASKED=str(asked), KILLS="aligned(1),")  # which only our kernels have
    assert Capability.KERNEL_OPTIONS in reported_off(kiln.run("release:m0").output)
    assert Capability.KERNEL_OPTIONS not in kiln.manifest("m0")["capabilities"]
    asked.unlink()
    assert {"probe:m0", "compile:m0:network"} <= kiln.run("release:m0").built
    assert kiln.manifest("m0")["capabilities"] == FOR_A_CPU


def test_a_probe_that_cannot_finish_at_all_fails(kiln):
    (asked := kiln.folder / "asked").touch()
    result = two_models(kiln, KILLS_CLANG_WHILE_ASKED, ASKED=str(asked), KILLS="").fail("compile:m0")
    assert result.failed == {"probe:m0"}
    assert "SIGKILL" in result.output


def with_own_code(kiln):
    kiln.own_code(kiln.folder.with_name("code"))
    write_dense(kiln.folder / "m.onnx")
    return kiln.registry({"m": {"onnx": "m.onnx"}})


# Appended to a wing, this makes one of its functions fail on the model alone, since a probe's trials have no socket.
FAILS_AFTER_THE_PROBE = """
def _failing(*arguments, theirs={function}):
    from stages.process.channel import channel
    channel._socket and {fault}
    return theirs(*arguments)
{function} = _failing
"""
SEGFAULT = "__import__('ctypes').string_at(0)"


@pytest.mark.slow
def test_wings_that_break_in_other_ways_cost_only_their_own_capabilities(kiln):
    """The first three cannot be imported, and the others pass the probe but fail on the model."""
    wing = with_own_code(kiln).code / "stages/accelerate"
    append(wing / "thneed_queue.py", "def (")
    append(wing / "quick_start.py", "1 / 0")
    append(wing / "sptg_writer.py", SEGFAULT)
    append(wing / "repairs.py", FAILS_AFTER_THE_PROBE.format(function="install", fault="[].pop()"))
    append(wing / "kernel_cache.py", FAILS_AFTER_THE_PROBE.format(function="_Cache.lower_all", fault=SEGFAULT))
    append(wing / "counting.py", FAILS_AFTER_THE_PROBE.format(function="count_kernels", fault=SEGFAULT))
    found = reported_off(output := kiln.run().output)
    expected = {Capability.THNEED: "Syntax", Capability.QUICK_START: "ZeroDivision", Capability.SPTG: "died"}
    expected |= {Capability.KERNEL_REPAIRS: "IndexError", Capability.KERNEL_CACHE: "SIGSEGV"}
    assert found.keys() == expected.keys()
    assert all(words in found[name] for name, words in expected.items()), found
    assert {*FOR_A_CPU} - {*kiln.manifest("m")["capabilities"]} == expected.keys()
    assert "`kernel counts` (it crashed with SIGSEGV)" in output
    assert not kiln.receipt("compile:m:network")["provisional"]


@pytest.mark.slow
def test_a_wing_that_fails_in_the_probe_or_lacks_a_file_costs_only_its_own_capability(kiln):
    """One crashes as it looks into the probe's JIT, one only in the long replay, and one lacks a file for the model."""
    wing = with_own_code(kiln).code / "stages/accelerate"
    append(wing / "retargeting.py", "def strip(jit):\n    __import__('os').abort()")
    in_the_replay = "any(frame.name == 'long_replay' for frame in __import__('traceback').extract_stack())"
    append(wing / "repairs.py", f"def install():\n    assert not {in_the_replay}, 'in the replay'")
    append(wing / "kernel_cache.py", FAILS_AFTER_THE_PROBE.format(function="_Cache.lower_all", fault="open('planted')"))
    without = ("kernel options", "tuning", "sptg", "kernel times", "kernel counts")
    kiln.registry({"m": {"onnx": "m.onnx"}}, targets={"cpu": {"env": {"MODELKILN_WITHOUT": ",".join(without)}}})
    found = reported_off(kiln.run("compile").output)
    assert found.keys() - {*without} == {Capability.RETARGETING, Capability.KERNEL_REPAIRS, Capability.KERNEL_CACHE}
    assert "SIGABRT" in found[Capability.RETARGETING] and "planted" in found[Capability.KERNEL_CACHE]
    assert "in the replay" in found[Capability.KERNEL_REPAIRS]
    assert kiln.receipt("compile:m:network")["provisional"]


@pytest.mark.slow
def test_a_warm_process_serves_no_model_whose_probe_found_other_capabilities(kiln):
    """The first probe meets a passing fault, so only the second model has the repairs."""
    append(
        with_own_code(kiln).code / "stages/accelerate/repairs.py",
        "def look():\n"
        f"    with open({str(kiln.folder / 'looked')!r}, 'a') as file:\n"
        "        is_first = not file.tell()\n"
        "        file.write('.')\n"
        "    if is_first:\n"
        "        raise OSError('planted')\n"
        "def install():\n"
        "    print('repaired')",
    )
    write_dense(kiln.folder / "n.onnx", 1)
    without = ",".join(name for name in PROVIDERS if name is not Capability.KERNEL_REPAIRS)
    models = {name: {"onnx": f"{name}.onnx"} for name in "mn"}
    kiln.registry(models, targets={"cpu": {"env": {"MODELKILN_WITHOUT": without}}}).run("-n1", "compile")
    has_repairs = {name: Capability.KERNEL_REPAIRS not in disabled(kiln, name) for name in models}
    assert has_repairs == {"m": False, "n": True}
    assert has_repairs == {name: "repaired" in kiln.log(f"compile:{name}:network").read_text() for name in models}


@pytest.mark.slow
def test_a_count_that_is_too_low_refuses_a_limit_before_any_compile(kiln):
    append(with_own_code(kiln).code / "stages/accelerate/counting.py", "def count_kernels(jit):\n    return 1")
    result = kiln.registry({"m": {"onnx": "m.onnx", "limits": {"kernels": 50}}}).fail()
    assert result.failed == {"metadata:m:capabilities"}
    assert "`limits.kernels` needs the capability `kernel counts`" in result.output
    assert not [step for step in result.ran if step.startswith("compile:")]


@pytest.mark.slow
def test_a_reader_whose_operators_cannot_be_found_still_builds(kiln):
    hidden = (
        "from tinygrad.nn import onnx as _onnx\n_onnx.onnx_ops = __import__('collections').ChainMap(_onnx.onnx_ops)"
    )
    vendor_tinygrad(kiln.folder / "fork", hidden)
    targets = {"cpu": {"tinygrad": "fork", "optimize": False}}
    kiln.registry({"m": {"onnx": {"synthetic": "multi_policy"}}}, targets=targets).run("validate:m:on_policy")
    assert b"Contiguous" in (kiln.build("m") / "graphs/on_policy/whole.onnx").read_bytes()


def test_the_inputs_that_decide_shapes_are_those_that_tinygrad_reads(kiln):
    script = """
        from tinygrad.nn.onnx import required_input_python_consts as theirs
        from stages.onnx_io.shape_analysis import READ_EARLY
        print(READ_EARLY == theirs)
    """
    assert kiln.python(script, DEV="CPU").strip() == "True"


def test_what_runs_on_the_device_needs_no_onnx_package(kiln):
    script = """
        import importlib, sys
        for name in ("compile.fused", "tune.kernels", "tune.search", "tune.frames", "tools.capabilities"):
            importlib.import_module(f"stages.{name}")
        import stages.accelerate.search
        print(*sys.modules)
    """
    loaded = set(kiln.python(script, DEV="CPU").split())
    assert "stages.probe.trial" in loaded
    assert not loaded & {"onnx", "onnxruntime", "google.protobuf"}


def assignments_to_tinygrad(source):
    tree = ast.parse(source)
    imports = (
        node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "tinygrad" in (node.module or "")
    )
    theirs = {alias.asname or alias.name for node in imports for alias in node.names}
    stored = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [text for text in map(ast.unparse, stored) if text.partition(".")[0] in theirs]


def test_a_native_build_patches_tinygrad_only_through_the_one_list():
    assert assignments_to_tinygrad("from tinygrad.engine import realize\nrealize.run_linear = None")
    files = [file for file in (ROOT / "stages").rglob("*.py") if "emulate" not in file.parts]
    found = {(file.name, text) for file in files for text in assignments_to_tinygrad(file.read_text())}
    assert found == {("runner.py", "Tensor.contiguous")}  # the list names this one, which the core cannot take from it
