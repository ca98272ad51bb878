"""The report, and the comparison of two releases."""

import base64
import io
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import tinygrad
from PIL import Image

from stages.protocol.validate import Excerpt
from tests.support.echo_models import write_echo_models
from tests.support.exporting import echo_entry
from tests.support.kiln import Kiln, copy_code
from tests.support.small_onnx import write_graph

MARKUP = '<img src=x onerror="alert(1)">|*'
MODEL = {
    "onnx": {"network": "net.onnx"},
    "output_slices": {"still": [0, 4], MARKUP: [4, 8]},
    "limits": {"kernels": 7, "step_ms": 9000, "frame_ms": 8000},
}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def write_adder(kiln, last):
    """Adds 0 to the first seven values, and `last` to the eighth."""
    text = "adder (float[1,8] x) => (float[1,8] outputs) { outputs = Add(x, bias) }"
    write_graph(kiln.folder / "net.onnx", text, {"bias": np.array([[0] * 7 + [last]], np.float32)})


def report(kiln, *arguments):
    kiln.run("report", *arguments)
    return Page((kiln.folder / "artifacts/cpu/report.html").read_text())


@pytest.fixture(scope="module")
def original(tmp_path_factory, shared_cache):
    kiln = Kiln(tmp_path_factory.mktemp("built"), shared_cache)
    write_adder(kiln, 1)
    kiln.registry({"m": MODEL}).run()
    shutil.copytree(kiln.release("m"), kiln.folder / "before/m")
    return kiln


@pytest.fixture
def built(original, kiln):
    shutil.copytree(original.folder, kiln.folder, dirs_exist_ok=True)
    return kiln


def test_the_page_shows_limits_kernels_and_the_timeline_and_keeps_markup_as_text(built):
    page, kernels = report(built), built.manifest("m")["units"]["network"]["kernels"]
    assert f"{kernels} of 7" in page.text and "of 9000 ms" in page.text and MARKUP in page.text
    assert not {tag for tag, _ in page.tags} & {"img", "script", "link"}
    assert any(attributes.get("title", "").startswith("release:m: built") for _, attributes in page.tags)
    assert page.text.index("% of 8000 ms") < page.text.index("of 9000 ms")
    found = json.loads(built.run("report", "--json").output)
    timed, (layer,) = found["kernels"]["m"]["network"], found["layers"]["m"]["network"]
    assert layer["name"] == "Add that gives outputs" and layer["name"] in page.text
    assert sum(kernel["launches"] for kernel in timed) == kernels
    assert all(kernel["ms"] > 0 and kernel["name"] in page.text for kernel in timed)


def test_the_markdown_has_the_same_table_and_a_failure_as_text(built):
    built.registry({"m": MODEL, "bad": {"onnx": {"network": "<b>*|.onnx"}}}).fail("fetch:bad")
    text = built.run("report", "--markdown").output
    assert re.search(r"^\| m \| fresh \| network \| [\d.]+ KiB \| \d of 7 \| .* of 9000 ms \|", text, re.MULTILINE)
    assert "| bad | failed | no release |" in text and r"\<b\>\*\|.onnx" in text and "<b>" not in text
    assert "<b>*|.onnx" in report(built, "--quick").text


def test_the_report_loads_no_pickle_that_is_not_the_released_one(built):
    (built.release("m") / "network_tinygrad.pkl").write_bytes(b"edited")
    assert "network_tinygrad.pkl is not the file that was released" in report(built).text


def test_diff_tells_which_slice_moved_and_how_far_without_loading_a_pickle(built):
    assert "m: outputs are bit-identical" in built.run("diff", "before", "artifacts/cpu/release").output
    write_adder(built, 1.25)
    built.registry({"m": {**MODEL, "behavior_version": "v9"}}).run()
    (built.folder / "before/m/network_tinygrad.pkl").write_bytes(b"of another tinygrad")
    found = json.loads(built.run("diff", "before/m", built.release("m"), "--json").output)["models"]["m"]
    slices = found["units"]["network"]["slices"]
    assert (slices["still"]["moved"], slices[MARKUP]["moved"]) == (0, 1)
    assert slices[MARKUP]["largest"] == pytest.approx(0.25)
    assert (found["toolchain"], found["interface"]) == ({}, {"behavior_version": [None, "v9"]})
    assert (list(found["sources"]), list(found["files"])) == (["network/model.onnx"], ["network_tinygrad.pkl"])
    assert f"most in network: {MARKUP}[3] moved by 0.25" in built.run("diff", "before/m", built.release("m")).output


@pytest.mark.slow
def test_check_passes_a_move_within_the_tolerance_and_fails_one_beyond_it(built):
    assert "has replaced another" in built.fail("diff", "--check").output
    write_adder(built, 1 + 2**-22)
    built.run()
    assert "outputs moved" in built.run("diff", "--check").output
    write_adder(built, 1.001)
    assert "failed: m is stale" in built.fail("diff", "--check").output  # the last change says nothing of this one
    assert "note: m is stale" in built.run("diff").output
    built.run()
    built.run("-a", "release:m")  # the same release again does not hide the move
    result = built.attempt("diff", "--check")
    assert result.status == 1 and f"failed: m network: {MARKUP}[3] moved by 0.001" in result.output
    assert built.attempt("diff", "before", "artifacts/cpu/release", "--check", "--json").status == 1
    assert built.attempt("diff").status == 0


def test_check_passes_nothing_that_it_cannot_judge(built):
    shutil.copytree(built.folder / "before", built.folder / "after")
    shutil.copytree(built.folder / "before/m", built.folder / "before/lost")
    assert "lost has no new release" in built.fail("diff", "before", "after", "--check").output
    write_adder(built, 1 + 2**-22)
    built.run()
    for release, outcome in ((built.folder / "before/m", built.run), (built.release("m"), built.fail)):
        measurements = json.loads((release / "measurements.json").read_text())
        del measurements["units"]["network"]["allowed"]  # as in a release from before tolerances were recorded
        (release / "measurements.json").write_text(json.dumps(measurements))
        output = outcome("diff", "before/m", built.release("m"), "--check").output
    assert "neither release has tolerances" in output
    (built.release("m") / "measurements.json").unlink()
    assert "cannot be judged" in built.fail("diff", "before/m", built.release("m"), "--check").output


@pytest.mark.slow
def test_diff_and_the_report_speak_in_a_drivers_units(kiln):
    text = "planner (float[1,990] x) => (float[1,990] outputs) { outputs = Add(x, bias) }"
    for yaw_rate in (0, 0.014):
        bias = np.full((1, 990), 0.1, np.float32)
        bias[0, 14] += yaw_rate
        write_graph(kiln.folder / "net.onnx", text, {"bias": bias}, slices={"plan": slice(0, 990)})
        kiln.registry({"m": {"onnx": "net.onnx"}}).run()
    assert "yaw rate at 0 s (plan[14]) moved by 0.014 rad/s" in " ".join(kiln.run("diff").output.split())
    assert re.search(
        r"Nearest to its tolerance: .* at [\d.]+ s \(plan\[\d+\]\) is off by", report(kiln, "--quick").text
    )


def test_diff_refuses_what_is_no_release_and_names_damage(built):
    assert "staged is not a release" in built.fail("diff", "staged", built.release("m")).output
    built.write("before/m/measurements.json", "{")
    assert "measurements.json is damaged" in built.fail("diff", "before/m", built.release("m")).output


def test_an_excerpt_of_a_large_output_keeps_each_slice_to_itself():
    values = Excerpt.of(np.arange(40_000, dtype=np.float32)).values(slice(1001, 1017))
    assert values == [1005, 1010, 1015]


@pytest.mark.slow
def test_diff_says_that_another_tinygrad_left_the_outputs_alone(built):
    package = built.folder / "fork/tinygrad"
    copy_code(Path(tinygrad.__file__).parent, package)
    (package / "added.py").touch()
    built.registry({"m": MODEL}, targets={"cpu": {"tinygrad": "fork"}})
    assert "built with another toolchain" in report(built).text
    built.run()
    shown = built.run("diff", "before/m", built.release("m")).output
    assert "bit-identical" in shown and re.search(r"tinygrad: \w{12} \u2192 \w{12}", shown)


@pytest.mark.slow
def test_a_browser_shows_each_warps_input_beside_its_output(kiln):
    write_echo_models(kiln.folder / "staged", "supercombo_20hz", (128, 64))
    kiln.registry({"m": {"onnx": "staged", "model_size": "128x64"}}, cameras=["640x400"]).run()
    sources = [attributes["src"] for tag, attributes in report(kiln).tags if tag == "img"]
    pictures = [Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))) for source in sources]
    assert [picture.size for picture in pictures] == [(320, 200), (128, 64)] * 2
    (red, _, blue), road = pictures[1].getpixel((4, 2)), pictures[1].getpixel((64, 60))
    assert blue > red + 40 and max(road) < 110, "the sky is at the top, and the road at the bottom"
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium")
    options = ["--headless", "--no-sandbox", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    files = [f"--user-data-dir={kiln.folder}/profile", "--screenshot=shot.png", "artifacts/cpu/report.html"]
    subprocess.run([chromium, *options, *files], cwd=kiln.folder, check=True, capture_output=True, timeout=120)
    shot = np.asarray(Image.open(kiln.folder / "shot.png").convert("RGB"), int)
    assert (np.abs(shot - pictures[1].getpixel((4, 2))).max(-1) < 8).sum() > 5000, "the page shows no sky"


def test_a_model_that_is_only_validated_has_its_units_in_the_report(kiln):
    kiln.registry({"m": echo_entry(kiln, "supercombo", ["starpilot"], cameras=["64x48"])}).run("validate")
    report = kiln.run("report", "--markdown").output
    assert "| supercombo |" in report and "| starpilot.model |" in report
    assert "validated as shown" in report and "not been built" not in report
    assert all(re.search(rf"\| {name} at 64x48( \| [\d.]+ ms){{3}} \|", report) for name in ("runtime", "starpilot"))
    kiln.run("report")
    assert "validated as shown" in (kiln.folder / "artifacts/cpu/report.html").read_text()


def test_a_model_whose_frames_are_late_is_not_released(kiln):
    entry = echo_entry(kiln, "supercombo", ["starpilot"], cameras=["64x48"], limits={"frame_ms": 1e-6})
    result = kiln.registry({"m": entry}).fail("--continue")
    assert result.failed == {"validate:m:long", "validate:m:long_starpilot"} and not kiln.release("m").exists()
    assert kiln.receipt("validate:m:long")["failure"].startswith("frame_ms: a frame from the 64x48 camera")
