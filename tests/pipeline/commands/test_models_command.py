"""`modelkiln models`, which takes the flags of StarPilot's `./models`."""

import json
import os

import pytest

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import parts
from pipeline.commands import one_model, starpilot
from pipeline.commands.parser import CommandParser
from stages.protocol.release import SplitRule
from stages.protocol.synthetic import FAMILIES
from stages.synthetic.build import write_model
from tests.support.echo_models import write_echo_models

FOLDERS = ("--input-dir", "in", "--output-dir", "out")


@pytest.mark.parametrize(
    ("words", "model"),
    [
        ("--sc2", "sc2"),
        ("--model sc2 --sc2 --force", "sc2"),
        ("--in --input-dir a=b", "in"),
        ("--dm --input-format auto", "dmonitoring"),
        ("--dmonitoring_model", "dmonitoring"),
        ("--model dm", "dmonitoring"),
    ],
)
def test_a_model_is_named_in_any_of_the_old_ways(words, model):
    starpilot._check_flags(options := CommandParser("models").options(words.split()))
    assert options.model == model


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--sc2 --model other", "the model other and the model sc2 contradict"),
        ("--sc2 --dm", "contradict"),
        ("--sc2 --list", "contradict"),
        ("--sc2 --split-artifact x", "contradict"),
        ("--dm --version v15", "--dm and --version contradict"),
        ("--dm --input-format split", "--dm and --input-format contradict"),
        ("--list --force", "contradict"),
        ("--sc2 --chunk-size-mib 100", "from 1 to 99"),
        ("--sc2 cross=true", "takes no variable cross"),
        ("--model ../x", "an id must be"),
        ("", "name a model"),
    ],
)
def test_contradictory_flags_are_refused(words, complaint):
    with pytest.raises(KilnError, match=complaint):
        CommandParser("models").run(words.split())


@pytest.mark.parametrize(
    ("staged", "words", "taken"),
    [
        ("supercombo big_supercombo", "--sc2", "supercombo"),
        ("supercombo big_supercombo", "--sc2 --target amd-egpu", "big_supercombo"),
        ("supercombo big_supercombo", "--big", "big_supercombo"),
        ("big_supercombo", "--sc2 --target amd-egpu", "big_supercombo"),
        ("big_supercombo", "--sc2", None),
        ("supercombo big/big_supercombo", "--sc2", None),
        ("supercombo big_other_supercombo", "--sc2 --target amd-egpu", None),
    ],
)
def test_files_with_no_id_serve_any_id_in_the_targets_size(kiln, monkeypatch, staged, words, taken):
    for name in staged.split():
        kiln.write(f"in/{name}.onnx", "")
    monkeypatch.chdir(kiln.folder)
    monkeypatch.setattr(one_model, "build", lambda options, document, *rest: document["models"][options.model])
    arguments = [*words.split(), "--version", "v12", *FOLDERS]
    if taken:
        assert CommandParser("models").run(arguments)["onnx"] == {"supercombo": f"{kiln.folder}/in/{taken}.onnx"}
    else:
        with pytest.raises(KilnError, match="sc2 is not staged"):
            CommandParser("models").run(arguments)


def test_the_version_on_record_is_looked_up_by_id(tmp_path):
    path = tmp_path / "versions.json"
    assert starpilot.recorded_version(path, "sc2") is None
    path.write_text('{"sc2": "v11"}', encoding="utf-8-sig")
    assert (starpilot.recorded_version(path, "sc2"), starpilot.recorded_version(path, "other")) == ("v11", None)
    path.write_text('{"sc2": ')
    with pytest.raises(KilnError, match="repair it, or give --version"):
        starpilot.recorded_version(path, "sc2")


def test_an_oversized_file_gets_parts_beside_it_and_loses_them_when_it_shrinks(tmp_path):
    export, folder = tmp_path / "export", tmp_path / "out"
    export.mkdir(), folder.mkdir()
    for size, suffixes in (
        (25, ["", ".p00", ".p01", ".p02", ".sha256"]),
        (15, ["", ".p00", ".p01", ".sha256"]),
        (9, [""]),
    ):
        (export / "m.pkl").write_bytes(bytes(range(size)))
        one_model.deliver({"m.pkl": export / "m.pkl"}, folder, SplitRule("parts", limit=12, part=10))
        assert sorted(os.listdir(folder)) == [f"m.pkl{suffix}" for suffix in suffixes]
        pieces = parts.find(folder / "m.pkl") or [folder / "m.pkl"]
        assert b"".join(piece.read_bytes() for piece in pieces) == (folder / "m.pkl").read_bytes() == bytes(range(size))


def test_an_older_file_is_named_once_and_one_that_only_looks_like_it_is_not(tmp_path, capsys):
    (older := tmp_path / "a_driving_vision_tinygrad.pkl").write_bytes(b"older")
    parts.split(older, tmp_path, older.name, "parts", 3)
    (tmp_path / "a_driving_knowngood_tinygrad.pkl").touch()
    starpilot.name_older(tmp_path, "a")
    assert [line.split(",")[0] for line in capsys.readouterr().out.splitlines()] == [f"kept {older}"]


def test_listing_splitting_and_a_failure_leave_the_older_files(kiln):
    for name in ("in/a/supercombo.onnx", "in/driving_vision.onnx", "out/a_driving_vision_tinygrad.pkl"):
        kiln.write(name, "no model")
    assert "(no id): vision\na: supercombo\n" in kiln.run("models", "--list", *FOLDERS).output
    assert "b is not staged" in kiln.fail("models", "--b", *FOLDERS).output
    assert "no name tells a split model" in kiln.fail("models", "--a", "--input-format", "split", *FOLDERS).output
    assert kiln.fail("models", "--a", "--target", "cpu", *FOLDERS).failed == {"fetch:a:supercombo"}
    (kiln.folder / "tinygrad_repo").mkdir()
    assert f"target: qcom\ntinygrad: {kiln.folder}/tinygrad_repo\n" in kiln.fail("models", "--a", *FOLDERS).output
    kiln.run("models", "--split-artifact", "in/driving_vision.onnx", *FOLDERS)
    assert sorted(os.listdir(kiln.folder / "out")) == [
        "a_driving_vision_tinygrad.pkl",
        "driving_vision.onnx.p00",
        "driving_vision.onnx.sha256",
    ]


@pytest.mark.slow
def test_the_output_folder_gets_the_exports_files_and_loses_none_that_no_manifest_lists(kiln, plain_tinygrad):
    write_echo_models(kiln.folder / "in", "split", (512, 256))
    write_model(kiln.folder / "in/dmonitoring_model.onnx", FAMILIES["dmonitoring"]["dmonitoring"], 0)
    kept = [f"sc2_driving_{name}_tinygrad.pkl" for name in ("amd", "knowngood", "policy")]
    for name in kept:
        kiln.write(f"out/{name}", "older")
    kiln.run("models", "--sc2", "--version", "v12", "--target", "cpu", *FOLDERS)
    assert sorted(os.listdir(kiln.folder / "out")) == [*kept, "sc2_driving_tinygrad.pkl"]
    script = """
        import pickle
        bundle = pickle.load(open("out/sc2_driving_tinygrad.pkl", "rb"))
        print(bundle["model_type"], bundle["behavior_version"], (1344, 760) in bundle, (1928, 1208) in bundle)
    """
    assert kiln.python(script, **plain_tinygrad) == "vision_policy v12 True True\n"

    arguments = ("models", "--dm", "--target", "cpu", *FOLDERS)
    with kiln.start(*arguments, "progress=json", "progress_range=0.2:0.9") as process:
        events = [json.loads(line) for line in process.stdout if line.startswith("{")]
    assert (process.returncode, events[0]["fraction"], events[-1]["fraction"]) == (0, 0.2, 0.9)
    assert {"dmonitoring_model_metadata.pkl", "dm_warp_1344x760_tinygrad.pkl"} < set(os.listdir(kiln.folder / "out"))
    assert "compile:dmonitoring:dmonitoring" in kiln.run(*arguments).restored
    assert "compile:dmonitoring:dmonitoring" in kiln.run(*arguments, "--force").built
