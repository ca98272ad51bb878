"""`modelkiln convert`, the manual's SCons rule, and `verify` of the export that they leave."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import tinygrad

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import export_manifest, manifest, parts, records
from modelkiln_runtime.run import host
from pipeline import own_files
from pipeline.commands import one_model
from pipeline.commands.parser import CommandParser
from pipeline.target.environment import BASELINES
from stages.protocol.release import SplitRule
from tests.support.echo_models import write_echo_models
from tests.support.exporting import consume
from tests.support.kiln import ROOT, copy_code
from tests.support.small_onnx import write_dense

SMALL = ("--set", "model_size=16x8", "--set", "cameras=[128x64]")


@pytest.mark.slow
def test_an_export_is_built_with_no_registry_and_verifies_among_other_files(kiln, plain_tinygrad):
    paths = write_echo_models(kiln.folder / "in", "split")
    kiln.write("out/other.onnx", "the fork's own")
    words = ("convert", *paths.values(), "--format", "starpilot", "--output-dir", "out", "--id", "m", *SMALL)
    assert "validate:m:export_starpilot" in kiln.run(*words, "--option", "container=oob").ran
    assert sorted(os.listdir(kiln.folder)) == ["in", "out"]
    out, name = kiln.folder / "out", "m_driving_tinygrad.pkl"
    assert sorted(os.listdir(out)) == ["m.starpilot.drive.npz", "m.starpilot.manifest.json", name, "other.onnx"]
    for component, path in paths.items():
        (folder := kiln.folder / "sources" / component).mkdir(parents=True)
        shutil.copyfile(path, folder / "model.onnx")
    assert consume(plain_tinygrad, "starpilot", out, kiln.folder / "sources", "oob")[0] == 0
    assert "device and 2 selftests" in kiln.run("verify", "out").output

    first = parts.split(out / name, out, name, "chunks", 1 << 15)[0]
    ours = first.read_bytes()
    first.write_bytes(bytes(1 << 15))
    assert "do not join to the manifest's sha256" in kiln.fail("verify", "out/m.starpilot.manifest.json").output
    before = {path: path.read_bytes() for path in out.iterdir()}
    assert f"{first.name} is in the way of the new {name}" in kiln.fail(*words, "--option", "container=oob").output
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    first.write_bytes(ours)
    again = kiln.run(*words, "--option", "container=oob")
    assert not [step for step in again.built if step.startswith(("compile", "validate"))]
    assert len(os.listdir(out)) == 4  # the chunks would have won over the new file


@pytest.mark.slow
def test_a_released_export_verifies_alone_after_its_chunks_were_joined(kiln):
    write_echo_models(kiln.folder / "in", "split")
    entry = {"onnx": "in", "model_size": "16x8", "cameras": ["128x64"], "exports": ["sunnypilot"]}
    kiln.registry({"m": entry}).run()
    car = shutil.copytree(kiln.release("m") / "sunnypilot", kiln.folder / "car/m")
    parts.join(whole := car / "driving_m_tinygrad.pkl", whole)
    for piece in car.glob("*.chunk*"):
        piece.unlink()
    kiln.command = [sys.executable, "-m", "modelkiln_runtime"]
    assert "device and 2 selftests" in kiln.run("verify", "car").output
    whole.write_bytes(whole.read_bytes()[::-1])
    assert f"{whole.name} is damaged" in kiln.fail("verify", "car").output
    whole.unlink()
    assert "a file is missing" in kiln.fail("verify", "car").output


@pytest.mark.slow
def test_a_cross_built_export_is_held_against_its_expected_outputs_on_the_device(kiln):
    write_echo_models(kiln.folder / "in", "supercombo")
    here = f"DEV=CPU:CLANG:{host.machine()},{BASELINES[host.machine()]}"
    kiln.run("convert", "in", "--format", "sunnypilot", "--output-dir", "out", *SMALL, "cross=true", "--env", here)
    before = sorted(os.listdir(kiln.folder / "out"))
    assert "parity and selftests" in kiln.run("verify", "out").output
    assert sorted(os.listdir(kiln.folder / "out")) == before
    (kiln.folder / "out/in.sunnypilot.model.npz").unlink()
    assert "its expected outputs are not beside it" in kiln.fail("verify", "out").output


def test_a_whole_release_can_be_asked_for_and_a_failure_changes_nothing(kiln):
    write_dense(kiln.folder / "My Net.onnx", 0)
    words = ("convert", "My Net.onnx", "--output-dir", "out", "--format")
    assert "release:my_net" in kiln.run(*words, "modelkiln").ran
    assert "1 selftest" in kiln.run("verify", "out").output
    before = {path: path.read_bytes() for path in (kiln.folder / "out").iterdir()}
    assert "no driving model" in kiln.fail(*words, "starpilot").output
    assert {path: path.read_bytes() for path in (kiln.folder / "out").iterdir()} == before


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("gone.onnx --format openpilot", "there is no file gone.onnx"),
        ("a.onnx b.onnx --format openpilot", "a --component for each"),
        ("a.onnx --format openpiolt", "^exports.*no format 'openpiolt'.*openpilot"),
        ("a.onnx --format openpilot --option layout=rign", "no 'rign'.*ring"),
        ("a.onnx --format openpilot --set cameras", "takes KEY=VALUE"),
        ("a.onnx --format openpilot --set camera=64x48", "unknown key.*cameras"),
        ("a.onnx --format openpilot --target qcom target=cpu", "contradict"),
    ],
)
def test_bad_arguments_are_named(tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    Path("a.onnx").touch(), Path("b.onnx").touch()
    with pytest.raises(KilnError, match=cause):
        CommandParser("convert").run([*words.split(), "--output-dir", "out"])
    assert not Path("out").exists()


def test_chunks_take_the_place_of_our_whole_file_and_of_our_earlier_chunks(tmp_path):
    out = shutil.copytree(ROOT / "tests/format_1_project/releases/cpu/dm", tmp_path / "out")
    new = shutil.copy(out / "dmonitoring_tinygrad.pkl", tmp_path)
    (out / "theirs.pkl").write_bytes(b"old")
    for part_bytes, suffixes in ((os.path.getsize(new) - 1, ["01of02", "02of02"]), (1 << 30, ["01of01"])):
        one_model.deliver({"dmonitoring_tinygrad.pkl": Path(new)}, out, SplitRule("chunks", 0, part_bytes))
        found = sorted(path.suffix for path in out.glob("dmonitoring_tinygrad*"))
        assert found == [f".chunk{suffix}" for suffix in (*suffixes, "manifest")]
    one_model.deliver({"theirs.pkl": Path(new)}, out, SplitRule("chunks", 0, 1 << 30))
    assert (out / "theirs.pkl").read_bytes() == b"old"


@pytest.mark.parametrize("needed_by_another", [False, True])
def test_files_that_only_the_replaced_manifest_lists_go_unless_they_were_edited(tmp_path, needed_by_another):
    stored = ROOT / "tests/format_1_project/releases/cpu"
    out, new = shutil.copytree(stored / "echo", tmp_path / "out"), stored / "dm"
    earlier, files = own_files.names_in(str(out)), {name: new / name for name in own_files.names_in(str(new))}
    (out / "NOTES.md").write_text("mine")
    (out / "vision_tinygrad.pkl").write_text("edited")
    if needed_by_another:
        shutil.copy(out / "manifest.json", out / "echo.x.manifest.json")
    one_model.deliver(files, out, None)
    left = own_files.names_in(str(out)) - files.keys()
    assert "policy_tinygrad.pkl" in earlier and ("policy_tinygrad.pkl" in left) == needed_by_another
    assert needed_by_another or left == {"NOTES.md", "vision_tinygrad.pkl"}


@pytest.mark.parametrize("theirs", [manifest.NAME, manifest.MEASUREMENTS])
def test_a_release_does_not_replace_another_programs_file_of_a_common_name(tmp_path, theirs):
    new = ROOT / "tests/format_1_project/releases/cpu/dm"
    (tmp_path / theirs).write_text('{"mine": 1}')
    with pytest.raises(KilnError, match=f"{theirs} is in the way"):
        one_model.deliver({name: new / name for name in own_files.names_in(str(new))}, tmp_path, None)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {theirs: '{"mine": 1}'}


@pytest.mark.parametrize(
    ("second", "left"),
    [
        ("driving_tinygrad.pkl", ""),
        ("big_driving_tinygrad.pkl", "a.dmonitoring.manifest.json a.drive.npz driving_tinygrad.pkl warp_2x2.pkl"),
    ],
)
def test_an_export_of_another_id_goes_once_its_model_is_overwritten_but_not_for_a_shared_warp(tmp_path, second, left):
    stored = ROOT / "tests/format_1_project/releases/cpu/dm/manifest.json"
    record, out = manifest.parse(stored.read_bytes(), str(stored)), tmp_path / "out"
    entry = replace(record.exports["dmonitoring"], files={}, units={})

    def convert(model, *names):
        files = {export_manifest.flat_name(model, name): tmp_path / name for name in names}
        for path in files.values():
            path.write_text(model)
        listed = {name: manifest.FileEntry(**vars(manifest.Blob.of(tmp_path / name))) for name in names}
        own = replace(record, model=model, units={}, files=listed, exports={"dmonitoring": entry})
        records.write(path := tmp_path / export_manifest.name_of(model, "dmonitoring"), manifest.sealed(own))
        one_model.deliver(files, out, None, {path.name: path})
        return {*files, path.name}

    out.mkdir()
    convert("a", "driving_tinygrad.pkl", "warp_1x1.pkl", "warp_2x2.pkl", "drive.npz")
    new = convert("b", second, "warp_1x1.pkl")
    assert {*os.listdir(out)} == {*new, *left.split()}


@pytest.mark.parametrize(
    "theirs", ["m.pkl.chunk01of01", "m.pkl.chunkmanifest", "m.pkl.p12", "m.pkl/notes", "m.pkl", "fork/m.pkl.p00"]
)
def test_a_file_that_is_in_the_way_is_named_and_nothing_is_written(tmp_path, theirs):
    (new := tmp_path / "new").write_bytes(b"new")
    (path := tmp_path / "out" / theirs).parent.mkdir(parents=True)
    path.symlink_to(new) if theirs == "m.pkl" else path.write_bytes(b"1")
    with pytest.raises(KilnError, match=f"{theirs.removesuffix('/notes')} is in the way"):
        one_model.deliver(dict.fromkeys(("first.pkl", "m.pkl", "fork/m.pkl"), new), tmp_path / "out", None)
    assert os.listdir(tmp_path / "out") == [theirs.partition("/")[0]]


@pytest.mark.slow
def test_the_manuals_scons_rule_builds_once_and_fails_for_a_bad_file(kiln):
    rule = re.search(r"```python\n(# SConscript.*?)```", (ROOT / "docs/forks.md").read_text(), re.DOTALL)[1]
    kiln.write("selfdrive/modeld/SConscript", rule.replace("--id driving", f"--id driving {' '.join(SMALL)}"))
    kiln.write(
        "SConstruct",
        """
        import os
        env, arch = Environment(ENV=os.environ), "x86_64"
        Export("env", "arch")
        SConscript("selfdrive/modeld/SConscript")
        """,
    )
    copy_code(Path(tinygrad.__file__).parent, kiln.folder / "tinygrad_repo/tinygrad")
    models = kiln.folder / "selfdrive/modeld/models"
    source = write_echo_models(models, "stateful")["supercombo"].rename(models / "driving_supercombo.onnx")
    environment = kiln.environment(PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

    def scons():
        done = subprocess.run(["scons"], cwd=kiln.folder, env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    status, output = scons()
    assert status == 0, output
    assert {"driving_tinygrad.pkl", "driving_warp_128x64_tinygrad.pkl"} < set(os.listdir(models))
    assert "selftests" in kiln.run("verify", models).output
    assert "is up to date" in scons()[1]
    source.write_bytes(b"no model")
    assert scons()[0] != 0
