"""The kernel cache, relinking and repeatable bytes. Validation holds every artifact here against onnxruntime."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import memory
from stages.accelerate import relinking
from stages.protocol.compile import Weight
from tests.support.devices import needs_mesa, needs_rusticl, rusticl_python
from tests.support.kiln import Kiln
from tests.support.rebuilding import artifact, check_a_fused_model, checkout, how, is_relinked
from tests.support.small_onnx import dense_weights, write_dense, write_graph
from tests.support.trees import released

VECTOR = "g (float[1,8] x) => (float[1,8] y) "


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def dense(path, second):
    write_dense(path, second, model_checkpoint=f"run {second}")


def renamed(path, second):
    one, two = ("p", "q") if second else ("v", "w")
    weights = {one: normal(second, 8), two: normal(second + 2, 8)}
    write_graph(
        path,
        VECTOR + f"{{ {one}_ = Sub(x, {one}) y = Mul({one}_, {two}) }}",
        dict(sorted(weights.items(), reverse=second)),
    )


def equal_at_first(path, second):
    write_graph(path, VECTOR + "{ a = Mul(x, v) y = Add(a, w) }", {"v": normal(0, 8), "w": normal(second, 8)})


def zeros_and_ones_at_first(path, second):
    weights = {"v": normal(1, 1), "w": normal(2, 8)} if second else {"v": np.ones(1, "f4"), "w": np.zeros(8, "f4")}
    write_graph(path, VECTOR + "{ a = Mul(x, v) y = Sub(a, w) }", weights)


def folded(path, second):
    text = "g (float[1,2,4,4] x) => (float[1,4,4,4] y) { c = Conv(x, w) y = BatchNormalization(c, gain, b, mean, var) }"
    weights = {name: normal([second, seed], 4) ** 2 + 0.5 for seed, name in enumerate(("gain", "b", "mean", "var"))}
    write_graph(path, text, weights | {"w": normal(second, 4, 2, 1, 1)})


def computed_at_capture(path, second):
    """The softmax involves only weights, so it runs once and is no part of the JIT."""
    write_graph(
        path,
        VECTOR + "{ s = Softmax(w) t = MatMul(s, v) y = MatMul(x, t) }",
        {"w": normal(second, 8, 8), "v": normal(second + 2, 8, 8)},
    )


def in_a_node(path, second):
    model = onnx.load(write_graph(path, VECTOR + "{ y = Sub(w, x) }"))
    model.graph.node.insert(
        0, helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(normal(second, 8)))
    )
    onnx.save(model, path)


def computed_shape(path, second):
    text = VECTOR + "{ s = Shape(w) t = Mul(s, one) r = Reshape(x, t) a = Add(r, w) y = Flatten<axis=0>(a) }"
    write_graph(path, text, {"w": normal(second, 2, 4), "one": np.ones(2, np.int64)})


def scalar(path, second):
    write_graph(path, VECTOR + "{ y = Mul(x, k) }", {"k": np.array(2.5 + second, np.float32)})


def indices(path, second):
    write_graph(path, VECTOR + "{ y = Gather<axis=1>(x, order) }", {"order": np.roll(np.arange(8)[::-1], second)})


def padding_value(path, second):
    """A float vector like any weight, but tinygrad reads what is computed from it as it builds the program."""
    text = "g (float[1,8] x) => (float[1,10] y) { value = ReduceSum<keepdims=0>(w) y = Pad(x, pads, value) }"
    write_graph(path, text, {"w": normal(second, 3), "pads": np.array([0, 1, 0, 1])})


RELINKED = (
    dense,
    renamed,
    equal_at_first,
    zeros_and_ones_at_first,
    folded,
    computed_at_capture,
    in_a_node,
    computed_shape,
)
COMPILED = (scalar, indices, padding_value)
PAIRS = {pair.__name__: pair for pair in (*RELINKED, *COMPILED)}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Two models of each kind, <kind>0 and then <kind>1."""
    folder = tmp_path_factory.mktemp("pairs")
    kiln = Kiln(folder / "project", folder / "cache").probed()
    for name, write in PAIRS.items():
        for second in (0, 1):
            write(kiln.folder / f"{name}{second}.onnx", second)
    kiln.registry({file.stem: {"onnx": file.name} for file in kiln.folder.glob("*.onnx")})
    kiln.run("compile:*0:*", "release:dense0")
    kiln.run("validate:*1:*", "release:dense1")
    return kiln


@pytest.mark.parametrize("name", PAIRS)
def test_new_weights_are_relinked_and_other_constants_are_not(pairs, name):
    assert not is_relinked(pairs, f"{name}0")
    assert is_relinked(pairs, f"{name}1") == (PAIRS[name] in RELINKED)


@pytest.mark.slow
def test_bytes_are_the_same_cold_and_relinked_in_any_folder(pairs, tmp_path):
    (cold := checkout(pairs, tmp_path)).run("compile:*1:*")
    for model in (f"{name}1" for name in PAIRS):
        assert not is_relinked(cold, model)
        assert artifact(cold, model) == artifact(pairs, model), model


@pytest.mark.slow
def test_bytes_are_the_same_from_the_kernel_cache(pairs, tmp_path):
    (other := checkout(pairs, tmp_path, "kernels", "patterns")).run("compile:computed_at_capture1", "compile:folded1")
    for model in ("computed_at_capture1", "folded1"):
        assert how(other, model).startswith("lowered 0 kernels")
        assert artifact(other, model) == artifact(pairs, model)


def test_a_relinked_artifact_loads_beside_its_origin_in_plain_tinygrad(pairs, plain_tinygrad):
    script = """
        import json, pickle, sys, numpy as np
        from tinygrad import Tensor
        jits = [pickle.load(open(path, "rb")) for path in sys.argv[1:]]
        results = [jit(x=Tensor(np.ones((1, 16), "f4"), device="NPY")) for jit in jits]
        print(json.dumps([result.tolist()[0] for result in results]))
    """
    files = [pairs.release(f"dense{seed}") / "network_tinygrad.pkl" for seed in (0, 1)]
    found = json.loads(pairs.python(script, *files, **plain_tinygrad))
    np.testing.assert_allclose(found, [dense_weights(seed).sum(axis=0) for seed in (0, 1)], atol=1e-5)


@pytest.mark.slow
def test_damaged_kernels_and_templates_are_misses(pairs, tmp_path):
    other = checkout(pairs, tmp_path, "kernels", "templates", "patterns", "binaries")
    for file in other.cache.glob("*/*"):
        content = bytearray(file.read_bytes())
        content[len(content) * 3 // 4] ^= 1
        file.write_bytes(content)
    other.run("compile:dense1")
    assert how(other, "dense1").endswith("took 0 from the cache")
    assert artifact(other, "dense1") == artifact(pairs, "dense1")


@pytest.mark.slow
def test_an_edit_of_our_code_reuses_nothing_and_keeps_the_bytes(pairs, tmp_path):
    other = checkout(pairs, tmp_path, "kernels", "templates")
    other.own_code(tmp_path / "code")
    with (other.code / "stages/accelerate/kernels/cpu/vector_source.py").open("a") as file:
        file.write("assert True\n")
    other.run("compile:dense1")
    assert how(other, "dense1").endswith("took 0 from the cache")
    assert artifact(other, "dense1") == artifact(pairs, "dense1")


def test_a_weight_that_is_linked_in_another_s_place_is_caught(tmp_path, monkeypatch, plain_tinygrad):
    monkeypatch.setenv("CC", plain_tinygrad["CC"])
    values = {"v": normal(0, 8).tobytes(), "w": normal(1, 8).tobytes()}
    (tmp_path / "data").write_bytes(b"".join(values.values()))
    weights = [Weight((8,), "float32", name, "data", 32 * at, 32) for at, name in enumerate(values)]
    network = SimpleNamespace(folder=tmp_path, architecture=SimpleNamespace(weights=weights))
    recipe = SimpleNamespace(networks={"network": network})
    with pytest.raises(KilnError, match="the weight w is not the file's"):
        relinking._check_weights(recipe, [memory.holding("CPU", values["v"])] * 2)


@pytest.mark.slow
def test_a_template_goes_by_the_tuning_of_its_own_kernels(pairs, tmp_path):
    other = checkout(pairs, tmp_path, "kernels", "templates", "patterns")
    listing = pairs.build("dense1") / "records/network.kernels.json"
    other.write("tuning.txt", f"version 1\ncpu {json.loads(listing.read_text())[0]} tinygrad\n")
    other.run("validate:dense1", "compile:folded1")
    assert is_relinked(other, "folded1") and how(other, "dense1").startswith("lowered 1 kernels")
    assert artifact(other, "dense1") != artifact(pairs, "dense1")


@pytest.mark.slow
def test_of_one_architecture_built_at_once_only_one_compiles(pairs, tmp_path):
    (other := checkout(pairs, tmp_path, "patterns", "kernels")).run("-n", 4, "compile:dense*")
    assert sorted(is_relinked(other, f"dense{seed}") for seed in (0, 1)) == [False, True]


def test_a_graph_whose_weights_choose_between_shapes_compiles_each_time(kiln):
    branches = "then_branch = a () => (float[1,8] p) { p = Mul(x, w) }, "
    branches += "else_branch = b () => (float[2,8] q) { q = Concat<axis = 0>(x, x) }"
    nodes = f"total = ReduceSum<keepdims = 0>(many) flag = Cast<to = 9>(total) y = If(flag) <{branches}>"
    for seed in (0, 1):
        weights = {"w": normal(seed, 8), "many": normal(seed, 32)}
        write_graph(kiln.folder / f"m{seed}.onnx", VECTOR + f"{{ {nodes} }}", weights)
    kiln.registry({f"m{seed}": {"onnx": f"m{seed}.onnx"} for seed in (0, 1)}).run("validate")
    assert not is_relinked(kiln, "m0") and not is_relinked(kiln, "m1")


@pytest.mark.slow
def test_the_step_unit_is_relinked(lone_kiln, tmp_path):
    check_a_fused_model(lone_kiln, tmp_path, target="cpu", units=["step"])


@pytest.mark.slow
@needs_mesa
def test_weights_that_become_textures_are_relinked(lone_kiln, tmp_path):
    check_a_fused_model(lone_kiln, tmp_path, "cross=true", target="qcom", units=["vision"])


@pytest.mark.slow
@needs_rusticl
def test_float16_textures_are_relinked_under_an_older_tinygrad(kiln, tmp_path):
    """There a texture is a buffer of its own kind, and a JIT a list of programs and buffers."""
    env = {"IMAGE": 1, "FLOAT16": 1, "RUSTICL_FEATURES": "fp16"}
    target = {"tinygrad": str(released("0.12.0")), "python": rusticl_python(tmp_path / "python"), "env": env}
    models = {f"m{seed}": {"onnx": {"synthetic": "split", "seed": seed}} for seed in (1, 2)}
    kiln.registry(models, target="opencl", targets={"opencl": target}).run("compile:m1:vision")
    kiln.run("validate:m2:vision")
    assert is_relinked(kiln, "m2", "vision", "opencl")
    assert b"read_imagef" in artifact(kiln, "m2", "vision", "opencl")


@pytest.mark.slow
def test_a_full_size_model_has_the_same_bytes_cold_and_relinked(lone_kiln, tmp_path):
    check_a_fused_model(lone_kiln, tmp_path, target="cpu", units=["vision"], size="full")


@pytest.mark.slow
def test_compiling_and_validating_never_hold_a_second_copy_of_the_weights(lone_kiln):
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal((4096, 4096), np.float32) / 64 for name in "pqrst"}
    text = "g (float[1,4096] x) => (float[1,4096] y) "
    text += "{ a = MatMul(x, p) b = MatMul(a, q) c = MatMul(b, r) d = MatMul(c, s) y = MatMul(d, t) }"
    size = write_graph(lone_kiln.folder / "m.onnx", text, weights).stat().st_size
    lone_kiln.registry({"m": {"onnx": "m.onnx", "container": "oob"}})
    # From a small process: a child's peak begins at its parent's size.
    script = """
        import resource, subprocess, sys
        subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10)
    """
    assert size < int(lone_kiln.python(script, *lone_kiln.command, "compile:m")) < 2.5 * size
    lone_kiln.registry({"m": {"onnx": "m.onnx", "container": "plain"}}).run("reference")
    assert size < int(lone_kiln.python(script, *lone_kiln.command, "selftest:m")) < 2.2 * size
