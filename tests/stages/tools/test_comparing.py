"""`infer` with several models, with folders and exports, under other targets, and on a device."""

import json
import re
import shutil
import subprocess

import pytest

from tests.support import logs
from tests.support.clips import approach, write_clip
from tests.support.kiln import Kiln
from tests.support.shipping import KEYS, write_supercombo
from tests.support.ssh_device import Device, bare_python
from tests.support.trees import released

pytestmark = pytest.mark.slow
FRAMES, ODD, EXPORT = 12, "<i>old|&\"'", "fork/m.sunnypilot.manifest.json"
MODELS = {"m": {"onnx": {"supercombo": "m.onnx"}, "exports": ["sunnypilot"], **KEYS}}


@pytest.fixture(scope="module")
def compared(tmp_path_factory, shared_cache):
    """`m` has had two sets of weights, and the release of the first is in the folder ODD."""
    kiln = Kiln(tmp_path_factory.mktemp("compared"), shared_cache).registry(MODELS)
    write_supercombo(kiln.folder / "m.onnx", seed=1)
    kiln.run()
    shutil.copytree(kiln.release("m"), kiln.folder / ODD)
    write_supercombo(kiln.folder / "m.onnx")
    kiln.run()
    shutil.copytree(kiln.release("m") / "sunnypilot", kiln.folder / "fork")
    write_clip(kiln.folder / "drive/qcamera.ts", approach((128, 96), FRAMES))
    events = [*logs.index("qRoadEncodeIdx", range(FRAMES)), logs.event("lateralPlan", 4, desire=3)]
    events += [logs.event("liveCalibration", n, rpyCalib=[0, n / 100, 0]) for n in (0, 5)]
    events += [logs.event("carState", n, vEgo=20) for n in range(60)]
    events += [logs.event("cameraOdometry", n, rot=[0, 0, 0.01]) for n in range(60)]
    logs.write_log(kiln.folder / "drive/rlog", events)
    said = kiln.run("infer", ODD, "m", EXPORT, "drive", "--json").output
    kiln.answer = json.loads(said[said.index("{") :])
    shutil.copytree(kiln.folder / "artifacts/cpu/infer", kiln.folder / "first")
    return kiln


def frames(folder):
    found = [path.read_bytes() for path in sorted(folder.glob("frame*"))]
    assert len(found) == FRAMES + 2  # with the first frame's two pictures
    return found


def test_an_export_alone_gives_what_its_release_does_and_other_weights_do_not(compared):
    first, driving = compared.folder / "first", compared.answer["kinds"]["driving"]
    assert [each["results"].rpartition("/")[2] for each in compared.answer["models"].values()] == ["m@2", "m", "m@3"]
    assert frames(first / "m") == frames(first / "m@3") != frames(first / "m@2")
    assert driving["models"]["m"] == driving["models"][EXPORT] != driving["models"][ODD]
    plans = [json.loads(path.read_text())["outputs"]["plan"][0] for path in sorted(first.glob("m/*.json"))]
    off = [abs(plan[0][3] - 20) * 3.6 for plan in plans[FRAMES // 2 :]]
    assert driving["models"]["m"]["figures"]["speed_kmh"] == pytest.approx(sum(off) / len(off), rel=1e-4)
    assert driving["disagreements"][0]["values"][ODD] != driving["disagreements"][0]["values"]["m"]


def test_the_page_keeps_a_name_as_text_and_asks_for_no_other_file(compared):
    page = (compared.folder / "first/compare.html").read_text(encoding="utf-8")
    markup = re.sub(r"<script.*?</script>", "", page, flags=re.DOTALL)
    assert ODD not in page and "&lt;i&gt;old|&amp;&#34;&#39;" in markup and "open loop" in markup
    assert "default-src 'none'" in markup and not re.search(r"src=|href=\"[^#]", markup)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_the_plots_and_opens_at_a_linked_frame(compared, tmp_path):
    quiet = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path}"]
    address = f"{(compared.folder / 'first/compare.html').as_uri()}#driving-10"
    command = ["chromium", *quiet, "--virtual-time-budget=5000", "--dump-dom", address]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    speed = json.loads((compared.folder / "first/m/frame00010.json").read_text())["outputs"]["plan"][0][0][3]
    assert '<output class="clock">0:00.5<' in shown and f"<output>{3.6 * speed:.1f}<" in shown
    assert shown.count('class="plot js-plotly-plot"') == 6


def test_a_device_with_only_numpy_gives_the_same_outputs(compared, kiln, tmp_path):
    device = Device(tmp_path / "device", bare_python(tmp_path / "python", "numpy"), has_sshd=False)
    device.registry(kiln, {"none": {"onnx": {"synthetic": "network"}}})
    given = [compared.folder / name for name in (ODD, EXPORT, "drive")]
    said = kiln.run("infer", *given, "--markdown", "target=car").output
    assert "\\<i\\>old\\|\\&" in said and "| They differ most at |" in said and "open loop" in said
    for there, here in (("m", "m@2"), ("m@2", "m")):
        assert frames(kiln.folder / "artifacts/car/infer" / there) == frames(compared.folder / "first" / here)
    assert any(device.folder.rglob("replay.py"))


def test_a_release_runs_under_the_target_that_has_its_tinygrad(compared, kiln):
    newer, given = {"extends": "cpu", "tinygrad": str(released("0.13.0"))}, ("old", compared.folder / "drive")
    shutil.copytree(compared.folder / ODD, kiln.folder / "old")
    kiln.registry({"none": {"onnx": {"synthetic": "network"}}}, targets={"cpu": newer})
    assert "and no target has both" in kiln.fail("infer", *given).output
    before = {"extends": "cpu", "tinygrad": str(released("0.14.0"))}
    kiln.registry({"none": {"onnx": {"synthetic": "network"}}}, targets={"cpu": newer, "before": before})
    kiln.run("infer", *given)
    assert frames(kiln.folder / "artifacts/cpu/infer/m") == frames(compared.folder / "first/m@2")


def test_new_weights_are_said_to_be_unbuilt(compared):
    assert compared.answer["models"]["m"]["stale"] is None
    write_supercombo(compared.folder / "m.onnx", seed=2)
    try:
        assert re.search("m is stale .*fetch:m.*release:m", compared.run("infer", "m", "drive").output)
    finally:
        write_supercombo(compared.folder / "m.onnx")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("m", "m"), "m is named twice"),
        (("m", "drive"), "is not a release"),
        (("m", ODD, "--input", "action_tt", "1", "1", "--json"), "no model takes an input named action_tt"),
    ],
)
def test_a_mistake_is_refused_before_any_replay(compared, arguments, message):
    assert message in compared.fail("infer", *arguments, "drive").output
