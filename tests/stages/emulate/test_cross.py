"""Building for hardware that is not here."""

import hashlib
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from tinygrad import helpers

from modelkiln_runtime.fast import firmware
from tests.support.devices import needs_mesa, needs_nvrtc
from tests.support.exporting import shrunk_entry
from tests.support.kiln import ROOT, TINY, Kiln

pytestmark = pytest.mark.slow

DIGEST = """
    import pathlib, sys
    from modelkiln_runtime.format import manifest
    from stages.emulate.opening import open_fake_devices
    from stages.compile.artifact import load_unit
    from stages.protocol.compile import Capture, Compiled
    from stages.protocol.params import File, Record
    build = pathlib.Path(sys.argv[1])
    open_fake_devices(build, ["CUDA"])
    tools = manifest.parse((build / "../../release/m/manifest.json").read_bytes(), "").toolchain
    compiled = Compiled(File(build / "network_tinygrad.pkl"), Record(build / "records/network.capture.json", Capture))
    print(load_unit(compiled, tools).selftest())
"""


def run_emulated(kiln, settings):
    env = kiln.environment(CACHEDB=str(kiln.folder / "cache.db"), PARALLEL="0", **settings)
    return json.loads(
        subprocess.check_output([sys.executable, ROOT / "tests/support/emulator_process.py", kiln.folder], env=env)
    )


@pytest.fixture(scope="module")
def for_cuda(tmp_path_factory, shared_cache):
    kiln = Kiln(tmp_path_factory.mktemp("cuda"), shared_cache)
    kiln.env = {"CUDA_VISIBLE_DEVICES": ""}
    kiln.registry({"m": TINY | {"limits": {"step_ms": 0.0001}}}, target="cuda")
    return kiln, kiln.run("cross=true")


@needs_nvrtc
def test_a_cross_build_says_that_it_has_not_run_and_what_it_needs(for_cuda):
    kiln, result = for_cuda
    manifest = kiln.manifest("m", "cuda")
    checks = manifest["units"]["network"]["checks"]
    assert "has not run on CUDA (sm_90)" in result.output
    assert "NVIDIA driver" in result.output
    assert manifest["toolchain"]["cross"]
    assert "NVIDIA driver" in manifest["toolchain"]["device_needs"][0]
    assert "parity" in checks["passed"]
    assert {"hardware", "step_ms"} <= set(checks["not_made"])
    assert checks["validated_on"] == "a host emulator, and never on CUDA (sm_90)"


@needs_nvrtc
def test_the_pickle_holds_the_targets_code_and_nothing_of_the_stand_in(for_cuda):
    pickled = (for_cuda[0].release("m", "cuda") / "network_tinygrad.pkl").read_bytes()
    assert b"sm_90" in pickled and b".visible .entry" in pickled  # how PTX declares a kernel
    assert b"stages." not in pickled


@needs_nvrtc
def test_a_damaged_weight_in_the_file_is_caught(for_cuda):
    kiln, _ = for_cuda
    build = kiln.build("m", "cuda")
    weight = max((each.raw_data for each in onnx.load(build / "onnx/network/model.onnx").graph.initializer), key=len)
    pickled = (build / "network_tinygrad.pkl").read_bytes()
    assert weight in pickled
    negated = (np.frombuffer(weight, np.uint8) ^ np.resize(np.uint8([0, 0, 0, 0x80]), len(weight))).tobytes()
    (build / "network_tinygrad.pkl").write_bytes(pickled.replace(weight, negated))
    assert "load: a weight of 1,024 bytes" in kiln.fail("cross=true", "--single", "validate:m:network").output
    record = build / "records/network.capture.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"weights": []}))
    assert "replay: the loaded unit" in kiln.fail("cross=true", "--single", "validate:m:network").output
    # With the record of the compile made to agree, only onnxruntime is left to object.
    digest = kiln.python(DIGEST, build, DEV="CUDA:CUDA:sm_90", CACHEDB=str(build / "cache.db")).strip()
    record.write_text(json.dumps(json.loads(record.read_text()) | {"digest": digest}))
    assert "parity: outputs" in kiln.fail("cross=true", "--single", "validate:m:network").output


def test_a_missing_device_is_an_error_and_no_cross_build(kiln):
    result = kiln.registry({"m": TINY}).fail("target=qcom", "compile")
    assert "cannot open the device QCOM" in result.output
    assert "cross=true" in result.output


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ({"extends": "metal"}, "build it where its hardware is"),
        ({"extends": "cuda", "arch": "gfx1200"}, "set `arch` to one such as sm_90"),
        ({"extends": "cpu", "arch": "native"}, "native is no architecture"),
        ({"extends": "cuda", "env": {"JITBEAM": 2}}, "JITBEAM times kernels on the device"),
        ({"extends": "qcom", "env": {"DEV": "QCOM:LLVM"}}, "only IR3 or CL works without the device"),
        ({"extends": "amd-egpu", "env": {"LLVM_PATH": __file__}}, "run `apt install libllvm19`"),
    ],
)
def test_what_cannot_be_cross_built_is_refused_with_the_remedy(kiln, target, cause):
    kiln.registry({"m": TINY}, target="car", targets={"car": target | {"cross": True}})
    assert cause in kiln.fail("compile").output


@pytest.mark.parametrize(
    ("settings", "uses"),
    [
        pytest.param({"DEV": "CUDA:CUDA:sm_90"}, "WMMA", marks=needs_nvrtc),
        ({"DEV": "AMD:LLVM:gfx1200"}, "WMMA"),
        pytest.param(
            {"DEV": "QCOM:IR3:a630,IMAGE_PITCH_ALIGNMENT=64", "IMAGE": "1", "FLOAT16": "1", "NOLOCALS": "1"},
            "texture",
            marks=[needs_mesa, pytest.mark.slow],
        ),
    ],
)
def test_the_emulator_runs_the_lowered_kernel_so_it_feels_a_wrong_launch_or_a_lost_barrier(kiln, settings, uses):
    matrix, vector = run_emulated(kiln, settings)
    assert uses in matrix["uses"]
    assert "BARRIER" in vector["uses"]
    for errors in (matrix, vector):
        assert errors["sound"] < 0.05
        assert not errors["faulty"] < 1


@needs_nvrtc
def test_a_guessed_work_group_keeps_to_the_bound_that_the_kernel_declares(kiln):
    matrix, _ = run_emulated(kiln, {"DEV": "CUDA:CUDA:sm_90", "NOLOCALS": "1", "TC": "0"})
    assert matrix["threads"] == 1


@needs_mesa
def test_a_split_model_cross_builds_for_the_comma_device_with_textures(kiln):
    model = {"onnx": {"synthetic": "split"}, "cameras": ["1344x760"], "exports": ["starpilot"]}
    assert "tinymesa" in kiln.registry({"m": model}).run("target=qcom", "cross=true").output
    manifest = kiln.manifest("m", "qcom")
    assert manifest["toolchain"]["env"]["DEV"] == "QCOM:IR3:a630,IMAGE_PITCH_ALIGNMENT=64"
    assert "parity" in manifest["units"]["vision"]["checks"]["passed"]


@needs_mesa
def test_a_supercombo_cross_builds_for_the_egpu_with_its_warp_on_the_adreno(kiln):
    model = shrunk_entry(kiln, "supercombo", fused=True)
    kiln.registry({"m": model}).run("target=amd-egpu", "cross=true")
    release = kiln.release("m", "amd-egpu")
    assert b"amdgpu_kernel" in (release / "step_tinygrad.pkl").read_bytes()
    assert b"amdgpu_kernel" not in (release / "warp_128x64_tinygrad.pkl").read_bytes()
    assert "history" in kiln.manifest("m", "amd-egpu")["units"]["step"]["checks"]["passed"]


@needs_mesa
def test_doctor_tells_native_from_cross_and_names_what_is_lacking(kiln):
    lines = [line for name in ("qcom", "metal") for line in kiln.run("doctor", f"target={name}").output.splitlines()]
    rows = {tuple(line.split()[:2]): line.split(None, 2)[2] for line in lines}
    assert any(line.strip().startswith("has ") and "canonical pickles, relinking" in line for line in lines)
    assert rows["qcom", "cross"].startswith("yes  a630")
    assert rows["qcom", "native"].startswith("no   cannot open the device QCOM")
    assert ("metal", "cross") not in rows


def test_the_egpus_firmware_comes_from_the_device_only_if_its_hash_is_right(tmp_path, monkeypatch):
    zstandard = pytest.importorskip("zstandard")
    (tmp_path / "amdgpu").mkdir()
    (tmp_path / "amdgpu/sound.bin.zst").write_bytes(zstandard.compress(b"firmware"))
    (tmp_path / "amdgpu/older.bin.zst").write_bytes(zstandard.compress(b"other firmware"))
    (tmp_path / "amdgpu/damaged.bin.zst").write_bytes(b"firmware")
    monkeypatch.setattr(helpers, "fetch_fw", lambda *wanted: b"downloaded")
    firmware.prefer_local(tmp_path)
    digest = hashlib.sha256(b"firmware").hexdigest()
    found = [helpers.fetch_fw("amdgpu", f"{name}.bin", digest) for name in ("sound", "older", "damaged", "absent")]
    assert found == [b"firmware", b"downloaded", b"downloaded", b"downloaded"]
