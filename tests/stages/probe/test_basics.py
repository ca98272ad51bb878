"""Faults of a tinygrad that no sample of a model, and no call of validation's own, need bring out."""

import collections
import functools
import gc
import itertools
import json
import shutil
import threading
import weakref
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from onnx.parser import parse_graph
from tinygrad import Tensor, TinyJit, codegen
from tinygrad.device import Buffer
from tinygrad.uop.ops import Ops, PatternMatcher, UPat

from modelkiln_runtime.check import basics, chain, sweep
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import memory, weights
from modelkiln_runtime.format.devices import Dev
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.run import buffers
from modelkiln_runtime.run.onnx_reader import onnx
from modelkiln_runtime.run.unit import Unit
from modelkiln_runtime.verify import Verdict, _run_units
from stages.accelerate.kernels import hook
from stages.accelerate.kernels.cpu import cpu_lowering, exponential
from stages.prepare import architecture
from stages.probe import trial
from stages.protocol.capabilities import Capabilities
from stages.protocol.failures import StageFailed
from stages.toolchain import operators
from tests.support.kiln import TINY

pytestmark = pytest.mark.slow
CPU = SimpleNamespace(device="CPU", warp_device="CPU", dev=Dev.parse("CPU"))


@pytest.fixture(autouse=True)
def _compiler(monkeypatch, plain_tinygrad):
    monkeypatch.setenv("CC", plain_tinygrad["CC"])


def test_an_honest_tinygrad_passes():
    assert basics.repeat([*basics.CHECKS, *sweep.NAMES["float32"]], CPU) == ([], None)


@pytest.mark.parametrize(
    ("method", "faulty", "operator"),
    [
        ("softmax", lambda x, axis: x.exp() / x.exp().sum(axis, keepdim=True), "Softmax"),
        ("square", lambda x: (x * x).half().contiguous().float(), "LayerNormalization"),
        ("exp", lambda x, exp=Tensor.exp: exp((x < -104).where(-x, x)), "Elu"),
    ],
)
def test_an_operator_that_fails_only_on_large_values_is_caught(monkeypatch, method, faulty, operator):
    monkeypatch.setattr(Tensor, method, faulty)
    name = f"{operator} in float32"
    assert f"{name} gives" in sweep.problems([name], "CPU")[name]
    assert sweep.problems([name], "CPU", tries_large_values=False) == {name: ""}


@pytest.mark.parametrize(
    ("name", "faulty"),
    [
        ("Softplus in float32", lambda honest, x: (1 + x.exp()).log()),
        ("LayerNormalization in float32", lambda honest, *inputs, epsilon: honest(*inputs)),
        ("Sin in float32", lambda honest, x, *ends: honest(x, *ends) if ends else honest((x.abs() < 30).where(x, -x))),
        ("LeakyRelu in float16", lambda honest, x, alpha: honest(x)),
        ("Softsign in float32", lambda honest, x: 1 / (1 / x.abs() + 1) * (x / x.abs())),  # only at 0
    ],
)
def test_a_fault_in_the_runner_itself_is_caught(monkeypatch, name, faulty):
    select = onnx.OnnxRunner._select_op
    monkeypatch.setattr(onnx.OnnxRunner, "_select_op", lambda *given: functools.partial(faulty, select(*given)))
    (problem,), _ = basics.repeat([name], CPU)
    assert f"{name} gives" in problem


def test_a_rewrite_of_two_operators_that_overflows_is_caught(monkeypatch):
    monkeypatch.setitem(operators._table(), "Sub", lambda x, most: (x.exp() / most.exp()).log())
    assert "gives nan" in sweep.problems([name := "Exp of a difference in float32"], "CPU")[name]


def test_an_exponential_of_our_own_that_is_wrong_is_caught(monkeypatch):
    compiler = SimpleNamespace(context=SimpleNamespace(tools=CPU), lowering=lambda: hook.giving_options({}, set()))
    # A matcher keeps the globals of its first use, and tinygrad keeps what it lowered: neither may outlive this test.
    negated = PatternMatcher([(UPat(Ops.EXP2, src=(UPat.var("power"),)), lambda power: -exponential._exp2(power))])
    monkeypatch.setattr(cpu_lowering, "short_exp2", negated)
    with patch.dict(codegen.to_program_cache, clear=True), pytest.raises(KilnError, match="Sigmoid in float32 gives"):
        trial._check_own_arithmetic(compiler)


def test_a_wrong_operator_refuses_only_the_models_that_compute_it_in_that_type():
    graph = parse_graph("g (float16[1] x) => (float[1] y) { a = Relu(x)  b = Cast<to = 1>(a)  y = Gelu(b) }")
    own = architecture._operators(graph)
    found = {"pruned weights": "", "Relu in float16": "", "Elu in float32": "wrong", "Gelu in float16": "wrong"}
    assert Capabilities({}, found).without({}).basics_for(own) == ("pruned weights", "Relu in float16")
    with pytest.raises(KilnError, match=r"wrong, and the model has that operator.*WITHOUT: large values"):
        Capabilities({}, {"Gelu by tanh in float32": "wrong"}).basics_for(own)


def test_a_machine_that_cannot_compile_says_so_and_fails_nothing(monkeypatch):
    monkeypatch.setattr(Tensor, "zeros", lambda *_, **__: open("/absent/clang"))  # noqa: SIM115
    problems, why = basics.repeat(["a fork's calls"], CPU)
    verdict = Verdict(selftests=1, basics_untried=why, can_compile=False).judged(False, False)
    assert not problems and not verdict.problems and "/absent/clang" in verdict.report("m")
    monkeypatch.setattr(Tensor, "tolist", Tensor.zeros)
    assert not basics.can_compile(CPU)


def test_basics_that_crash_on_a_machine_that_can_compile_do_not_pass(echoes, monkeypatch):
    monkeypatch.setattr(basics, "_repeated", lambda *_: 1 / 0)
    verdict = _run_units(Release(echoes.release("split")), ["policy"])
    assert "division by zero" in verdict.judged(False, allow_unchecked=False).problems[0]
    assert verdict.judged(False, allow_unchecked=True).report("m").startswith("unchecked m")


def test_an_operator_that_cannot_be_compiled_leaves_the_others_tried(monkeypatch):
    monkeypatch.setitem(operators._table(), "Relu", lambda x: x.clip(0, 6))
    monkeypatch.setitem(operators._table(), "Abs", lambda x: x.to("ABSENT"))
    found = sweep.problems(["Abs in float32", "Add in float32", "Relu in float32"], "CPU")
    assert "gives 6" in found.pop("Relu in float32") and found == {"Add in float32": ""}


def test_an_old_tinygrad_s_norm_is_computed_in_float32():
    def norm(x):
        return (x * (x * x).contiguous().mean().rsqrt(),)

    x = Tensor([-400.0, 400.0], device="CPU").half()
    assert (norm(x)[0].tolist(), operators._in_float32(norm)(x)[0].tolist()) == ([0, 0], [-1, 1])


def test_an_output_that_numpy_reads_only_once_is_caught(monkeypatch):
    read = functools.cache(Tensor.numpy)
    monkeypatch.setattr(Tensor, "numpy", lambda self: read(self))
    assert "newest output" in basics.calls_of_a_fork("CPU")


def test_keywords_that_are_bound_in_the_caller_s_order_are_caught(monkeypatch):
    kind = type(TinyJit(dict))

    def call(self, sound=kind.__call__, **given):
        return sound(self, **dict(zip(("queue", "matrix", "part"), given.values(), strict=True)))

    monkeypatch.setattr(kind, "__call__", call)
    assert "newest output" in basics.calls_of_a_fork("CPU")


@pytest.mark.parametrize(
    "is_copied", [lambda array: array.ndim > 1, lambda array: array.base is not None, lambda array: 1 in array.shape]
)
def test_a_fork_s_array_that_is_copied_once_is_caught(monkeypatch, is_copied):
    def tensor(array, device):
        return Tensor(array.copy() if is_copied(array) else array, device=device)

    tensor.zeros = Tensor.zeros
    monkeypatch.setattr(basics, "Tensor", tensor)
    assert "newest output" in basics.calls_of_a_fork("CPU")


def test_a_weight_that_never_arrives_from_another_thread_is_caught(monkeypatch):
    def create(self, *arguments, sound=Buffer.__init__, **options):
        sound(self, *arguments, **options)
        if threading.current_thread() is not caller and self.is_allocated():
            memory.read(self, allow_zero_copy=True)[:] = bytes(self.nbytes)

    caller = threading.current_thread()
    monkeypatch.setattr(Buffer, "__init__", create)
    assert "another thread" in basics.calls_of_a_fork("CPU")


def test_queues_of_zeros_that_share_their_memory_are_caught(monkeypatch):
    zeros = Tensor.zeros(1, 2, 2, device="CPU").contiguous().realize()
    monkeypatch.setattr(Tensor, "zeros", lambda *_, **__: zeros)
    assert "share their memory" in basics.calls_of_a_fork("CPU")


def test_a_weight_that_is_lost_since_it_begins_with_zeros_is_caught(monkeypatch):
    def load(*arguments):
        if not any(memory.read(buffer := Buffer(*arguments))[:256]):
            memory.write(buffer, bytes(buffer.nbytes))
        return buffer

    monkeypatch.setattr(weights, "_upload_and_release", lambda make, *arguments: load(*arguments))
    assert "mostly zero" in basics.pruned_weights("CPU")


def test_zeros_that_are_never_written_are_caught(monkeypatch):
    monkeypatch.setattr(Tensor, "zeros", lambda *shape, dtype, device: buffers.empty(shape, dtype, device))
    assert "in its memory before" in basics.memory_of_a_fork("CPU")


def test_zeros_that_fill_only_whole_pages_are_caught(monkeypatch):
    def zeros(*shape, dtype, device):
        (data := np.ones(shape, dtype)).reshape(-1).view(np.uint8)[: data.nbytes >> 12 << 12] = 0
        return Tensor(data, device=device)

    monkeypatch.setattr(Tensor, "zeros", zeros)
    assert "in its memory before" in basics.memory_of_a_fork("CPU")


def test_an_array_of_zeros_that_is_never_uploaded_is_caught(monkeypatch):
    def tensor(array, device):
        return Tensor(array, device=device) if array.any() else buffers.empty(array.shape, array.dtype.name, device)

    tensor.zeros = Tensor.zeros
    monkeypatch.setattr(basics, "Tensor", tensor)
    assert "an array of zeros" in basics.memory_of_a_fork("CPU")


@pytest.mark.parametrize("alignment", [1, 4096])
def test_a_camera_s_buffer_that_is_copied_once_is_caught(monkeypatch, alignment):
    def from_blob(address, *others, sound=Tensor.from_blob, **options):
        tensor = sound(address, *others, **options)
        return tensor if address % alignment else tensor.clone()

    monkeypatch.setattr(Tensor, "from_blob", from_blob)
    assert "camera's buffer" in basics.memory_of_a_fork("CPU")


def test_a_camera_s_buffer_that_is_recycled_for_the_next_is_caught(monkeypatch):
    def from_blob(address, shape, sound=Tensor.from_blob, **options):
        tensor = sound(freed.pop(shape, address), shape, **options)
        weakref.finalize(tensor, freed.__setitem__, shape, address)
        return tensor

    freed = {}
    monkeypatch.setattr(Tensor, "from_blob", from_blob)
    assert "camera's buffer" in basics.memory_of_a_fork("CPU")


def test_an_upload_that_loses_its_last_partial_chunk_is_caught(monkeypatch):
    def tensor(array, device):
        kept = array.size >> 18 << 18 or array.size
        return Tensor(array * (np.arange(array.size) < kept).reshape(array.shape), device=device)

    tensor.zeros = Tensor.zeros
    monkeypatch.setattr(basics, "Tensor", tensor)
    assert "does not hold all of it" in basics.memory_of_a_fork("CPU")


def test_a_jit_that_keeps_its_inputs_until_its_result_is_read_is_caught(monkeypatch):
    kind, unread = type(TinyJit(dict)), {}

    def call(self, picture, sound=kind.__call__):
        return sound(self, picture=unread.setdefault(self, picture))

    monkeypatch.setattr(kind, "__call__", call)
    monkeypatch.setattr(Tensor, "numpy", lambda self, sound=Tensor.numpy: unread.clear() or sound(self))
    assert "an earlier result" in basics.new_tensors_of_a_fork("CPU")


@pytest.mark.parametrize("place", ["CPU", "NPY"])
def test_a_jit_that_knows_its_inputs_by_their_ids_is_caught(monkeypatch, place):
    kind, known = type(TinyJit(dict)), {}

    def call(self, picture, sound=kind.__call__):
        is_mapped = picture.device == place
        return sound(self, picture=Tensor(known.setdefault(id(picture), picture.uop)) if is_mapped else picture)

    monkeypatch.setattr(kind, "__call__", call)
    assert "an earlier result" in basics.new_tensors_of_a_fork("CPU")


def test_the_probe_refuses_a_tinygrad_that_fails_one_and_only_notes_a_wrong_operator(monkeypatch):
    monkeypatch.setattr(trial, "_in_a_child", lambda work: work())
    monkeypatch.setattr(trial, "open_toolchain", lambda *_: None)
    monkeypatch.setattr(sweep, "NAMES", {"float32": ["Relu in float32"]})
    monkeypatch.setattr(basics, "CHECKS", {})
    monkeypatch.setitem(operators._table(), "Relu", lambda x: x.clip(0, 6))
    assert "gives 6" in trial.check_basics(SimpleNamespace(tools=CPU), None, True)["Relu in float32"]
    assert not trial.check_basics(SimpleNamespace(tools=CPU), None, tries_large_values=False)
    basics.CHECKS["pruned weights"] = lambda device: f"wrong on {device}"
    with pytest.raises(KilnError, match="wrong on CPU: build with another commit"):
        trial.check_basics(SimpleNamespace(tools=CPU), None, True)


def test_verify_repeats_those_that_the_manifest_names(echoes, monkeypatch, tmp_path):
    shutil.copytree(echoes.release("split"), release := tmp_path / "split")
    record = json.loads((file := release / "manifest.json").read_text())
    record["units"]["policy"]["checks"]["basics"] = ["a fork's memory"]
    file.write_text(json.dumps(record))
    monkeypatch.setattr(Tensor, "zeros", lambda *shape, dtype, device: buffers.empty(shape, dtype, device))
    (problem,) = _run_units(Release(release), ["policy"]).problems
    assert "fails on this device: history: a queue from `Tensor.zeros`" in problem


def test_with_no_dev_verify_does_not_let_tinygrad_search_for_a_device(kiln):
    kiln.probes_in_full = True
    kiln.registry({"m": TINY}).run()
    script = """
        import pathlib, sys, tinygrad
        from modelkiln_runtime.verify import verify
        tinygrad.Device.get_available_devices = lambda: sys.exit("tinygrad went looking for a device")
        print(verify(pathlib.Path("artifacts/cpu/release/m")).report("m"))
    """
    assert "a fork's calls" in kiln.manifest("m")["units"]["network"]["checks"]["basics"]
    assert kiln.python(script).splitlines() == ["ok      m: files, tinygrad, device and 1 selftest"]


def test_a_car_s_device_that_stops_after_two_to_the_sixteen_calls_is_caught(monkeypatch):
    def wrapping(function, **examples):
        jit, calls = TinyJit(function), itertools.count()

        def call(x):
            number = next(calls)
            is_read = number < 3 or number % 56 == 2  # leaving the others out saves this test most of its time
            return jit(x=x) if is_read and number < 1 << 16 else jit.captured.ret

        return call

    monkeypatch.setattr(chain, "loaded_jit", wrapping)
    car = SimpleNamespace(**vars(CPU) | {"dev": Dev.parse("QCOM")})
    (problem,), _ = basics.repeat(["pruned weights"], car)
    assert "replay: with one small kernel, after 65578 calls" in problem


@pytest.mark.parametrize("is_garbage", [False, True])
def test_a_jit_that_keeps_a_buffer_from_each_call_is_caught(monkeypatch, is_garbage):
    monkeypatch.setattr(trial, "SEGMENT", 200)
    jit, kept = TinyJit(chain.function("CPU", 1)), []

    def leaking(x):
        holder = [] if is_garbage else kept
        holder += [holder, memory.allocate("CPU", x.nbytes())]
        return jit(x=x)

    trial._replay_without_a_leak(Unit(jit, chain.SIGNATURE, CPU), 1)
    with pytest.raises(StageFailed, match="more bytes of the device"):
        trial._replay_without_a_leak(Unit(leaking, chain.SIGNATURE, CPU), 1)


def test_a_written_out_silu_that_overflows_is_caught(monkeypatch):
    monkeypatch.setitem(operators._table(), "Mul", lambda x, gate: x * x.exp() / (1 + x.exp()))
    assert "gives" in sweep.problems([name := "Sigmoid as a gate in float32"], "CPU")[name]


def test_a_jit_that_copies_a_camera_s_buffer_once_is_caught(monkeypatch):
    kind = type(TinyJit(dict))
    imported = functools.cache(lambda tensor: Tensor(tensor.numpy().copy(), device="CPU").realize())
    monkeypatch.setattr(
        kind, "__call__", lambda self, picture, sound=kind.__call__: sound(self, picture=imported(picture))
    )
    assert "does not follow the camera's buffer" in basics.frames_of_a_fork("CPU")


def test_a_view_that_does_not_follow_its_block_is_caught(monkeypatch):
    monkeypatch.setattr(memory, "view", lambda block, size, _: memory.holding("CPU", bytes(memory.read(block))[:size]))
    assert "after 0 uploads" in basics.frames_of_a_fork("CPU")


@pytest.mark.parametrize(("sound_copies", "names"), [(1, ["a fork's frames"]), (4095, ["pruned weights"])])
def test_uploads_of_one_block_that_stop_arriving_are_caught(monkeypatch, sound_copies, names):
    def copy_from(self, source, sound=Buffer.copy_from):
        copies[self, source] += 1
        return sound(self, source) if copies[self, source] <= sound_copies else self

    copies = collections.Counter()
    monkeypatch.setattr(Buffer, "copy_from", copy_from)
    monkeypatch.setattr(chain, "many_calls", lambda tools: None)
    assert f"after {sound_copies} uploads" in basics.repeat(names, CPU)[0][0]


def test_a_softmax_that_takes_its_largest_value_from_the_first_block_is_caught(monkeypatch):
    def faulty(x, axis):
        return (weights := (x - x[..., :128].max(axis, keepdim=True)).exp()) / weights.sum(axis, keepdim=True)

    monkeypatch.setattr(Tensor, "softmax", faulty)
    found = sweep.problems(["Softmax in float32", name := "Softmax of long rows in float32"], "CPU")
    assert [each for each, problem in found.items() if problem] == [name]


def test_a_jit_that_keeps_the_first_of_a_camera_s_buffers_is_caught(monkeypatch):
    kind, bound = type(TinyJit(dict)), {}
    monkeypatch.setattr(
        kind,
        "__call__",
        lambda self, picture, sound=kind.__call__: sound(self, picture=bound.setdefault(self, picture)),
    )
    assert "does not follow the camera's buffer" in basics.frames_of_a_fork("CPU")


def test_a_wrapped_picture_of_several_axes_that_is_copied_is_caught(monkeypatch):
    def from_blob(address, shape, sound=Tensor.from_blob, **options):
        tensor = sound(address, shape, **options)
        return tensor.clone() if len(shape) > 1 else tensor

    monkeypatch.setattr(Tensor, "from_blob", from_blob)
    assert "does not follow the camera's buffer" in basics.frames_of_a_fork("CPU")


def test_a_large_block_that_is_uploaded_only_once_is_caught(monkeypatch):
    def copy_from(self, source, sound=Buffer.copy_from):
        copies[self, source] += source.device == "NPY" and source.nbytes > 1 << 16
        return sound(self, source) if copies[self, source] <= 1 else self

    copies = collections.Counter()
    monkeypatch.setattr(Buffer, "copy_from", copy_from)
    assert "after 1 uploads" in basics.frames_of_a_fork("CPU")


def test_a_weight_of_zeros_that_is_never_uploaded_is_caught(monkeypatch):
    def load(*given, sound=basics.containers.load):
        return [each if any(memory.read(each)) else memory.allocate("CPU", each.nbytes) for each in sound(*given)]

    monkeypatch.setattr(basics.containers, "load", load)
    assert "mostly zero" in basics.pruned_weights("CPU")


def test_a_variance_that_is_taken_in_one_pass_is_caught(monkeypatch):
    def faulty(x, gain, bias=0, *, epsilon):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) * ((x * x).mean(-1, keepdim=True) - mean * mean + epsilon).rsqrt() * gain + bias

    monkeypatch.setattr(onnx.OnnxRunner, "_select_op", lambda *_: faulty)
    usual, steady = "LayerNormalization in float32", "LayerNormalization of steady values in float32"
    found = sweep.problems([usual, steady], "CPU")
    assert not found[usual] and "gives" in found[steady]
    assert sweep.problems([steady], "CPU", tries_large_values=False) == {steady: ""}


@pytest.mark.parametrize(
    ("operator", "faulty"),
    [
        ("Round", lambda x: (x.abs() + 0.5).floor() * x.sign()),
        ("GreaterOrEqual", lambda x, y: y < x),
        ("Floor", Tensor.trunc),
        ("ArgMax", lambda x, axis, keepdims: 16 - x.flip(axis).argmax(axis)),
    ],
)
def test_an_operator_that_is_wrong_on_a_tie_is_caught(monkeypatch, operator, faulty):
    monkeypatch.setitem(operators._table(), operator, faulty)
    name = f"{operator} in float32"
    assert f"{name} gives" in sweep.problems([name], "CPU")[name]


def test_a_device_that_needs_the_garbage_collector_is_caught(monkeypatch):
    def call(self, tensors=None, sound=Unit.call):
        if gc.isenabled() or next(uncollected) < 500:
            results.update(sound(self, tensors))
        return results

    uncollected, results = itertools.count(), {}
    monkeypatch.setattr(Unit, "call", call)
    assert "the same input gives another output" in chain.many_calls(CPU)


def test_an_operator_that_a_device_cannot_repeat_is_named(monkeypatch):
    monkeypatch.setitem(operators._table(), "Abs", lambda x: x.to("ABSENT"))
    monkeypatch.setattr(chain, "many_calls", lambda tools: None)
    problems, why = basics.repeat(["Abs in float32", "Relu in float32"], CPU)
    assert problems == [] and "Abs in float32 ran where it was built" in why


def test_a_device_with_no_clang_on_its_path_repeats_every_operator(kiln):
    script = """
        from types import SimpleNamespace
        from modelkiln_runtime.check import basics, sweep
        from modelkiln_runtime.format.devices import Dev
        basics.chain.many_calls = lambda tools: None
        print(basics.repeat(sweep.NAMES["float16"], SimpleNamespace(device="CPU", dev=Dev.parse("CPU")))[1])
    """
    assert kiln.python(script, DEV="CPU", CC="", PARALLEL="2") == "None\n"


@pytest.mark.parametrize(
    ("case", "faulty"),
    [
        ("with an infinite side", lambda choice, a, b: choice * a + (1 - choice.float()) * b),
        ("as a limit", lambda choice, a, b: b.minimum(2)),
    ],
)
def test_a_choice_that_is_rewritten_wrongly_is_caught(monkeypatch, case, faulty):
    monkeypatch.setitem(operators._table(), "Where", faulty)
    assert "gives" in sweep.problems([name := f"Where {case} in float32"], "CPU")[name]


def test_reads_that_go_stale_after_a_thousand_are_caught(monkeypatch):
    def numpy(self, sound=Tensor.numpy):
        return (reads.append(sound(self)) if len(reads) < 1024 else None) or reads[-1]

    reads = []
    monkeypatch.setattr(Tensor, "numpy", numpy)
    assert "on frame 1022, a JIT gives an earlier result" in basics.new_tensors_of_a_fork("CPU")


@pytest.mark.parametrize("operator", ["Gather", "GatherND"])
def test_a_table_whose_row_32_counts_twice_is_caught(monkeypatch, operator):
    def faulty(table, rows):
        return (found := sound(table, rows)) * (1 + (rows == 32)).reshape(found.shape)

    sound = operators._table()[operator]
    monkeypatch.setitem(operators._table(), operator, faulty)
    assert "near 32, Gather" in sweep.problems([name := f"{operator} in float32"], "CPU")[name]
