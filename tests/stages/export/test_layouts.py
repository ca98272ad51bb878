"""openpilot's layouts, sunnypilot and IQ.Pilot's later formats, each in the hands of its consumer."""

import re

import pytest

from tests.support.exporting import CAMERAS, HALF_PRECISION
from tests.support.imitations import bytes_only
from tests.support.layouts import entry_of, error_of, under
from tests.support.trees import released

OLDER = "0.13.0"  # the first release that has views of buffers, which `generic` needs


@pytest.mark.slow
def test_a_release_verifies_and_is_cut_as_its_fork_reads_it(kiln, plain_tinygrad):
    names = ("generic_big", "retargetable", "iq_3", "sptg_supercombo")
    kiln.registry({name: entry_of(kiln, name, cameras=CAMERAS) for name in names}).run()
    for name in names:
        assert error_of(kiln, name, plain_tinygrad, kiln.release(name)) == 0
    kiln.run("verify")
    assert {path.name for path in (kiln.release("generic_big") / "openpilot").iterdir()} == {
        "big_driving_tinygrad.pkl.chunk01of01",
        "big_driving_tinygrad.pkl.chunkmanifest",
        "generic_big.openpilot.manifest.json",
        *(f"big_driving_warp_{camera}_tinygrad.pkl" for camera in CAMERAS),
    }
    assert (kiln.release("sptg_supercombo") / "sunnypilot/driving_sptg_supercombo_tinygrad.pkl").is_file()


@pytest.mark.slow
def test_sptg_that_the_newest_tinygrad_wrote_is_right_under_another(kiln, plain_tinygrad, tmp_path):
    """The newest JIT's calls name no buffers. Its retargetable files are loaded by validation alone."""
    models = {name: entry_of(kiln, name) for name in ("sptg_supercombo", "retargetable")}
    newest = {
        "tinygrad": str(bytes_only(tmp_path / "newest")),
        "env": {"CPU_THREADS": 1},
    }  # the real one has no threads
    kiln.registry(models, targets={"cpu": newest}).run("export")
    assert error_of(kiln, "sptg_supercombo", plain_tinygrad) == 0


@pytest.mark.slow
def test_what_a_tinygrad_cannot_write_is_refused_before_any_compile(kiln, plain_tinygrad):
    settings, _ = under(released(OLDER), kiln, plain_tinygrad)
    kiln.registry({name: entry_of(kiln, name) for name in ("sptg_supercombo", "retargetable")}, **settings)
    result = kiln.fail("export", "--continue")
    assert all(f"needs the capability `{name}`" in result.output for name in ("sptg", "retargeting"))
    assert not [task for task in result.built if task.startswith("compile")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "names"),
    [
        (None, ("bare", "ring", "warp_history", "supercombo", "iq_4", "iq_5", "sunny_multi", "sptg_stateful")),
        (OLDER, ("generic", "iq_5", "sunny_supercombo")),
        ("0.12.0", ("ring",)),  # of that layout's time
    ],
)
def test_a_fork_gives_an_echo_model_exactly_its_history(kiln, plain_tinygrad, version, names):
    settings, environment = under(released(version), kiln, plain_tinygrad) if version else ({}, plain_tinygrad)
    kiln.registry({name: entry_of(kiln, name) for name in names}, **settings).run("export")
    assert {name: error_of(kiln, name, environment) for name in names} == dict.fromkeys(names, 0)


@pytest.mark.slow
@pytest.mark.parametrize("version", [None, OLDER])
def test_a_realistic_model_agrees_with_onnxruntime(kiln, plain_tinygrad, version):
    settings, environment = under(released(version), kiln, plain_tinygrad) if version else ({}, plain_tinygrad)
    names = ("generic", "sunny_stateful", "iq_4", *(() if version else ("monitoring_generic", "monitoring_ring")))
    kiln.registry({name: entry_of(kiln, name, realistic=True) for name in names}, **settings).run("export")
    for name in names:
        assert error_of(kiln, name, environment) < HALF_PRECISION, name


@pytest.mark.slow
def test_a_step_for_each_camera_repeats_neither_the_network_s_kernels_nor_its_weights(lone_kiln):
    kiln = lone_kiln.registry({"m": entry_of(lone_kiln, "iq_3", realistic=True, cameras=["768x448", "896x448"])})
    kiln.run("compile:m:supercombo")
    kiln.run("bundle")
    logs = [kiln.log(f"compile:m:export_iq_egpu_model_{size}").read_text() for size in ("768x448", "896x448")]
    first, second = (list(map(int, re.search(r"lowered (\d+) kernels, and took (\d+)", log).groups())) for log in logs)
    assert first[1] >= 3  # the network's, but for those that read its inputs
    assert second[0] <= 4 < first[0]  # those that read the packed bytes, whose number has changed
    (bundle,) = (kiln.build("m") / "bundles/iq_egpu").iterdir()
    apart = sum(path.stat().st_size for path in kiln.build("m").glob("export_iq_egpu_*_tinygrad.pkl"))
    assert bundle.stat().st_size < apart - 0.8 * (kiln.build("m") / "onnx/supercombo/model.onnx").stat().st_size


@pytest.mark.slow
def test_a_retargetable_file_s_weights_are_read_back(kiln):
    exports = {"openpilot": {"retargetable": True}}
    kiln.registry({"m": {"onnx": {"synthetic": "stateful"}, "exports": exports}}, cameras=CAMERAS[:1]).run("export")
    file = kiln.build("m") / "bundles/openpilot/driving_tinygrad.pkl"
    content = bytearray(file.read_bytes())
    content[-4] ^= 1  # the last digit of the last weight
    file.write_bytes(content)
    assert "load: a weight of" in kiln.fail("--single", "validate:m:export_openpilot").output
