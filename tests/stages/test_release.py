import hashlib
import os

import numpy as np
import pytest

from tests.support.http_server import serve
from tests.support.small_onnx import write_dense

WITHOUT_MODELKILN = """
    import pickle, sys
    import numpy as np, onnxruntime

    class Strict(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.split(".")[0] in ("tinygrad", "numpy", "builtins"), module
            return super().find_class(module, name)

    from tinygrad import Tensor
    calls = []
    for name, x in zip("aba", np.linspace(-1, 1, 48, dtype=np.float32).reshape(3, 1, 16)):
        np.random.seed(0)
        jit = Strict(open(f"artifacts/cpu/release/{name}/network_tinygrad.pkl", "rb")).load()
        calls.append((name, x, jit, jit(x=Tensor(x, device="NPY").realize())))
    for name, x, jit, result in calls:
        assert jit.captured.expected_names == ["x"]
        expected = onnxruntime.InferenceSession(f"{name}.onnx").run(None, {"x": x})[0]
        print(np.abs(result.numpy() - expected).max())
"""


def test_artifacts_built_apart_and_copies_of_one_work_together_under_plain_tinygrad(kiln, plain_tinygrad):
    for seed, name in enumerate("ab"):
        write_dense(kiln.folder / f"{name}.onnx", seed)
    kiln.registry({name: {"onnx": f"{name}.onnx"} for name in "ab"}).run()
    errors = np.array(kiln.python(WITHOUT_MODELKILN, **plain_tinygrad).split(), float)
    assert errors.shape == (3,)
    assert errors.max() < 1e-5


def test_a_file_that_shrinks_leaves_no_part_behind(kiln):
    def release(width):
        write_dense(kiln.folder / "m.onnx", width=width)
        kiln.registry({"m": {"onnx": "m.onnx", "split": {"limit_mib": 1, "part_mib": 1}}}).run()
        return sorted(path.name.removeprefix("network_tinygrad.pkl") for path in kiln.release("m").glob("*tinygrad*"))

    assert release(36_000) == [".p00", ".p01", ".p02", ".sha256"]
    assert release(20_000) == [".p00", ".p01", ".sha256"]
    joined = b"".join(path.read_bytes() for path in sorted(kiln.release("m").glob("*.p0?")))
    assert joined == (kiln.build("m") / "network_tinygrad.pkl").read_bytes()
    assert kiln.manifest("m")["files"]["network_tinygrad.pkl"]["sha256"] == hashlib.sha256(joined).hexdigest()
    assert release(24) == [""]


def test_a_failed_build_leaves_the_previous_release(kiln):
    write_dense(kiln.folder / "a.onnx")
    kiln.registry({"a": {"onnx": "a.onnx"}}).run()
    before = {path.name: path.read_bytes() for path in kiln.release("a").iterdir()}
    kiln.write("a.onnx", "<!DOCTYPE html><html>Sign in</html>")
    assert "HTML" in kiln.fail().output
    assert {path.name: path.read_bytes() for path in kiln.release("a").iterdir()} == before


def test_a_download_is_made_once_for_every_model_and_its_credentials_are_kept_out(lone_kiln):
    data = write_dense(lone_kiln.folder.parent / "m.onnx").read_bytes()
    with serve() as server:
        server.add("m.onnx", data)
        source = {"url": server.url("m.onnx").replace("//", "//me:s3cret@"), "sha256": hashlib.sha256(data).hexdigest()}
        result = lone_kiln.registry({name: {"onnx": {"network": source}} for name in "ab"}).run("fetch")
        assert len(server.ranges()) == 1
    assert os.path.samefile(*(lone_kiln.build(name) / "onnx/network/model.onnx" for name in "ab"))
    kept = [path for path in (lone_kiln.folder / "artifacts").rglob("*") if path.is_file()]
    assert not [path for path in kept if b"s3cret" in path.read_bytes()]
    assert "s3cret" not in result.output


def test_a_git_lfs_pointer_is_named(kiln, data):
    assert "Git LFS" in kiln.registry({"m": {"onnx": str(data / "lfs_pointer.onnx")}}).fail().output


@pytest.mark.slow
def test_the_real_driver_monitoring_model_is_released(kiln, data):
    kiln.registry({"dm": {"onnx": {"network": str(data / "dmonitoring_0.8.9.onnx")}}}).run()
    manifest = kiln.manifest("dm")
    assert "parity" in manifest["units"]["network"]["checks"]["passed"]
    assert manifest["synthetic"] is False


@pytest.mark.slow
def test_a_real_transformer_is_fetched_over_https_and_released(kiln):
    source = {
        "url": "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model.onnx",
        "sha256": "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e",
    }
    shapes = {name: [1, 32] for name in ("input_ids", "attention_mask", "token_type_ids")}
    kiln.registry({"minilm": {"onnx": {"network": source}, "input_shapes": shapes}}).run()
    unit = kiln.manifest("minilm")["units"]["network"]
    assert "parity" in unit["checks"]["passed"]
    assert unit["signature"]["arguments"]["input_ids"]["bound"] == 30522
    assert unit["signature"]["outputs"]["last_hidden_state"]["shape"] == [1, 32, 384]


def test_both_warps_build_for_the_smallest_camera(kiln):
    models = {family: {"onnx": {"synthetic": family}, "model_size": "16x8"} for family in ("split", "dmonitoring")}
    assert "validate:dmonitoring:warp_2x2" in kiln.registry(models, cameras=["2x2"]).run("validate:*:warp_*").ran
