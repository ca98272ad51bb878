"""Each export, in the hands of a consumer that imports nothing of the project."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.exporting import CAMERAS, HALF_PRECISION, consume, echo_entry, shrunk_entry
from tests.support.shipping import write_supercombo

QUEUES = ("img_q", "big_img_q", "feat_q", "desire_q", "packed_npy_inputs")
STATES = ("packed_npy_inputs", "state_img_q", "state_desire_q", "state_feat_q")
COMMIT = "0123456789abcdef0123456789abcdef01234567"
MIB = 1 << 20


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "container", "keys"),
    [
        ("multi_policy", "oob", {"model_type": "vision_multi_policy", "policy_order": ["on_policy", "off_policy"]}),
        slow("stateful", "iq", {"model_type": "supercombo", "frame_skip": 1, "policy_input_keys": STATES}),
        slow("supercombo_20hz", "plain", {"model_type": "supercombo", "frame_skip": 1}),
    ],
)
@pytest.mark.slow
def test_starpilot_gives_a_model_exactly_its_history(kiln, plain_tinygrad, family, container, keys):
    features = (4,) if family == "stateful" else (2, 2)  # the big model's have two sides
    kiln.registry({"m": echo_entry(kiln, family, {"starpilot": {"container": container}}, features)}).run(
        "export:m:starpilot"
    )
    error, found = consume(
        plain_tinygrad, "starpilot", kiln.build("m") / "starpilot", kiln.build("m") / "onnx", container
    )
    assert error == 0
    assert found == {
        "format_version": 1,
        "frame_skip": 4,
        "image_history_pipeline": "policy",
        "warp_input_keys": ("tfm", "big_tfm"),
        "policy_input_keys": QUEUES,
        "execution_device": "CPU",
        "warp_device": "CPU",
        **keys,
    }


def test_catalog_v26_is_an_arena_with_its_extra_keys(kiln, plain_tinygrad):
    options = {"catalog": "v26", "compiler_revision": COMMIT}
    kiln.registry({"m": echo_entry(kiln, "supercombo", {"starpilot": options}, behavior_version="v15")}).run("export")
    error, found = consume(
        plain_tinygrad, "starpilot", kiln.build("m") / "starpilot", kiln.build("m") / "onnx", "arena"
    )
    assert error == 0
    extra = {"artifact_abi": "tinygrad_single_v1_arena", "compiler_revision": COMMIT, "behavior_version": "v15"}
    assert extra.items() <= found.items()


@pytest.mark.slow
def test_an_export_is_released_verified_and_renamed_without_a_compile(kiln, plain_tinygrad):
    entry = echo_entry(kiln, "split", ["starpilot"])
    kiln.registry({"m": entry}).run()
    error, found = consume(plain_tinygrad, "starpilot", kiln.release("m") / "starpilot", kiln.build("m") / "onnx")
    assert (error, found["model_type"], found["policy_order"]) == (0, "vision_policy", ["policy"])
    export = kiln.manifest("m")["exports"]["starpilot"]
    assert export["files"] == {"starpilot/m_driving_tinygrad.pkl": "plain"}
    assert export["checks"]["passed"] == ["contents", "together", "drive"]
    assert {"replay", "parity", "history"} <= set(export["units"]["model"]["checks"]["passed"])
    assert "7 selftests" in kiln.run("verify", kiln.release("m")).output
    assert not kiln.run().ran

    in_chunks = entry | {"exports": {"starpilot": {"split": {"scheme": "chunks"}}}}
    assert kiln.registry({"m": in_chunks}).run().ran <= {"split:m", "release:m"}
    built = kiln.registry({"renamed": entry}).run().built
    assert {name.partition(":")[0] for name in built} == {"fetch", "export", "split", "release"}
    assert (kiln.release("renamed") / "starpilot/renamed_driving_tinygrad.pkl").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, slow(1)])
def test_iq_pilot_runs_its_warp_and_its_model(kiln, plain_tinygrad, version):
    exports = ["iq_warp", {"iq_egpu": {"format": version}}]
    kiln.registry({"m": {"onnx": {"synthetic": "supercombo"}, "cameras": ["1344x760"], "exports": exports}})
    kiln.run("export")
    assert consume(plain_tinygrad, "iq", kiln.build("m"), kiln.build("m") / "onnx")[0] < HALF_PRECISION


@pytest.mark.slow
def test_driver_monitoring_is_plain_whatever_the_units_are(kiln, plain_tinygrad):
    entry = {"onnx": {"synthetic": "dmonitoring"}, "cameras": ["1344x760"], "container": "arena"}
    kiln.registry({"dm": entry | {"exports": "dmonitoring"}}).run("export")
    folder = kiln.build("dm") / "dmonitoring"
    assert len(list(folder.iterdir())) == 3
    assert consume(plain_tinygrad, "dmonitoring", folder, kiln.build("dm") / "onnx")[0] < HALF_PRECISION


@pytest.mark.slow
def test_the_warp_may_be_on_another_device(kiln, plain_tinygrad):
    entry = shrunk_entry(kiln, "split", exports={"starpilot": {"container": "arena"}})
    kiln.registry({"m": entry}, target="two", targets={"two": {"extends": "cpu", "warp_device": "CPU:1"}}).run()
    release, sources = kiln.release("m", "two"), kiln.build("m", "two") / "onnx"
    error, found = consume(plain_tinygrad, "starpilot", release / "starpilot", sources, "arena")
    assert error < HALF_PRECISION
    assert (found["warp_device"], found["execution_device"]) == ("CPU:1", "CPU")
    kiln.run("verify", release)


@pytest.mark.slow
def test_a_large_bundle_is_split_released_verified_and_run_from_its_parts(kiln, plain_tinygrad, tmp_path):
    """test_publish.py has one of over 100 MiB, under the forks' own limits."""
    write_supercombo(kiln.folder / "large/supercombo.onnx", padding_mib=5)
    entry = {"onnx": "large", "model_size": "16x8", "split": {"limit_mib": 3, "scheme": "chunks"}}
    entry["exports"] = {"starpilot": {"container": "oob", "split": {"limit_mib": 4, "scheme": "parts"}}}
    kiln.registry({"m": entry}, cameras=CAMERAS).run()
    name, files = "m_driving_tinygrad.pkl", kiln.manifest("m")["files"]
    assert 5 * MIB < files[f"starpilot/{name}"]["size"] < 8 * MIB  # both cameras share the weights
    chunks = [f"supercombo_tinygrad.pkl.chunk0{n}of02" for n in (1, 2)]
    assert list(files["supercombo_tinygrad.pkl"]["parts"]) == chunks

    copy = shutil.copytree(kiln.release("m"), tmp_path / "copy")
    shipped = {path.name for path in (copy / "starpilot").iterdir()}
    assert shipped == {f"{name}.p00", f"{name}.p01", f"{name}.sha256", "m.starpilot.manifest.json"}
    verifying = """
        import pathlib, sys
        from modelkiln_runtime import verify
        print(verify.verify(pathlib.Path(sys.argv[1])).report("m"))
    """
    assert kiln.python(verifying, copy, DEV="CPU").startswith("ok      m: files, tinygrad, device and")
    error, _ = consume(plain_tinygrad, "starpilot", copy / "starpilot", kiln.build("m") / "onnx", "oob")
    assert error < HALF_PRECISION
    (copy / f"starpilot/{name}.p01").unlink()
    assert f"{name}.p01" in kiln.fail("verify", copy).output


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.12.0", "0.13.0"])
def test_a_fork_s_own_tinygrad_builds_what_it_then_loads(kiln, plain_tinygrad, version):
    vendored = Path(os.environ.get("MODELKILN_TEST_TINYGRADS", "absent"), version).resolve()
    if not vendored.is_dir():
        pytest.skip("MODELKILN_TEST_TINYGRADS names no folder")
    entry = echo_entry(kiln, "supercombo", {"starpilot": {"container": "arena"}})
    kiln.registry({"m": entry}, targets={"cpu": {"tinygrad": str(vendored)}}).run("export")
    environment = plain_tinygrad | {"PYTHONPATH": str(vendored), "CACHEDB": str(kiln.folder / "cache.db")}
    assert consume(environment, "starpilot", kiln.build("m") / "starpilot", kiln.build("m") / "onnx", "arena")[0] == 0
