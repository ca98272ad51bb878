"""Sources and surroundings that are odd or wrong, met by the real command."""

import hashlib
import os
import subprocess
import threading

import numpy as np
import onnx
import pytest

from modelkiln_runtime.format.release import Release
from tests.support.http_server import Reply, serve
from tests.support.kiln import TINY, Kiln
from tests.support.small_onnx import dense_weights, write_dense, write_graph

CUT = 1 << 17


def pinned(url, data, **more):
    return {"onnx": {"network": {"url": url, "sha256": hashlib.sha256(data).hexdigest(), **more}}}


def test_a_download_cut_short_and_then_refused_is_resumed_by_the_next_run(lone_kiln, tmp_path):
    data = write_dense(tmp_path / "m.onnx", width=5000).read_bytes()
    with serve() as server:
        url = server.add("m", data, Reply(cut=CUT), then=Reply(status=503))
        assert "503" in lone_kiln.registry({"m": pinned(url, data)}).fail("fetch").output
        server.add("m", data)
        lone_kiln.run("fetch")
        assert server.ranges()[-1] == f"bytes={CUT}-"
    assert (lone_kiln.build("m") / "onnx/network/model.onnx").read_bytes() == data


def write_with_external_data(path, location):
    model = onnx.load(write_dense(path))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    path.write_bytes(model.SerializeToString())


def test_a_source_that_is_no_model_or_reaches_outside_its_folder_fails_alone(lone_kiln):
    folder = lone_kiln.folder
    secret = folder / "secret.bin"
    secret.write_bytes(dense_weights().tobytes())
    write_with_external_data(folder / "in/parent.onnx", "../secret.bin")
    write_with_external_data(folder / "in/absolute.onnx", str(secret))
    os.mkfifo(folder / "in/fifo.onnx")
    (folder / "in/folder.onnx").mkdir()
    (folder / "in/dangling.onnx").symlink_to("nowhere")
    (folder / "in/link.onnx").symlink_to(write_dense(folder / "real.onnx"))
    causes = dict.fromkeys(("parent", "absolute"), "not a file inside its folder")
    causes |= dict.fromkeys(("fifo", "folder", "dangling"), "does not exist, or is not a file")
    models = {name: {"onnx": f"in/{name}.onnx"} for name in (*causes, "link")}
    with serve() as server:
        models["large"] = pinned(server.add("m", bytes(4 << 20), then=Reply(length=False)), b"other", size=1000)
        result = lone_kiln.registry(models).fail("fetch", "--continue")
    assert result.built == {"fetch:link:network"}
    for name, words in (causes | {"large": "far larger"}).items():
        assert words in result.output.partition(f"fetch:{name}:network failed")[2].partition("log:")[0]


@pytest.mark.parametrize("place", ["release/m/mine.onnx", "build/m/onnx/network/model.onnx"])
def test_a_source_among_the_outputs_is_never_built_over(kiln, place):
    source = write_dense(kiln.folder / "artifacts/cpu" / place)
    (kiln.folder / "link.onnx").symlink_to(source)
    result = kiln.registry({"m": TINY, "other": {"onnx": "link.onnx"}}).fail("release:m")
    assert "would replace link.onnx" in result.output
    assert source.read_bytes() == write_dense(kiln.folder / "again.onnx").read_bytes()


EXPORTED = {
    "weights_as_inputs": "(float[1,16] x, float[16,24] w, float[3] unused) => (float[?,?] y) { y = MatMul(x, w) }",
    "scalars": "(double x, bool[1] b) => (double y, bool[1] b, float[2] c, float k)"
    "{ y = Neg(x) c = Constant<value=float[2]{1,2}>() k = Constant<value=float{3}>() }",
    "shapes": "(float[2,3] x) => (float[2,3] y, int64[2] s) { s = Shape(x) t = Transpose(x) y = Reshape(t, s) }",
    # It is true of the first two samples, so only a further one shows that it varies.
    "rarely_varies": "(float[1,16] x) => (bool[1,1] y) { s = ReduceMax<axes=[1]>(x) y = Greater(s, high) }",
}


def test_files_as_exporters_write_them_are_released_in_a_folder_of_any_name(tmp_path, shared_cache):
    kiln = Kiln(tmp_path / 'mes modèles: l\'"été" $x', shared_cache)
    for name, text in EXPORTED.items():
        write_graph(kiln.folder / f"{name}.onnx", f"g {text}", {"w": dense_weights(), "high": np.float32([0.9])})
    kiln.registry({name: {"onnx": f"{name}.onnx"} for name in EXPORTED}).run()
    assert [
        name for name in EXPORTED if "parity" not in kiln.manifest(name)["units"]["network"]["checks"]["passed"]
    ] == []


def test_a_build_needs_no_standard_output(kiln):
    command = ["sh", "-c", '"$@" >&-', "sh", *kiln.registry({"m": TINY}).command]
    done = subprocess.run(command, cwd=kiln.folder, env=kiln.environment(), stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr, kiln.manifest("m")["model"]) == (0, "", "m")


def test_a_reader_never_meets_half_a_release_while_the_command_replaces_it(kiln):
    def build_in_turn():
        for seed in (1, 0, 1):
            kiln.registry({"m": {"onnx": {"synthetic": "network", "seed": seed}}}).run()

    kiln.registry({"m": TINY}).run()
    builder, seen = threading.Thread(target=build_in_turn), set()
    builder.start()
    while builder.is_alive():
        with Release(kiln.release("m")) as release:
            builder.join(0.01)
            assert [problem for name in release.manifest.files for problem in release.problems(name)] == []
            seen.add(release.manifest.units["network"].selftest)
    assert len(seen) == 2
