"""status, why, dry-run, graph, clean and forget, held against what a build then really does."""

import json
import shutil
from pathlib import Path

import pytest
import tinygrad

from stages.protocol.synthetic import FAMILIES
from stages.synthetic.build import write_model
from tests.support.kiln import TINY, Kiln, copy_code

MINE = {"onnx": {"network": "staged/net.onnx"}}
LATER = {**TINY, "on_demand": True}


def stage(kiln, seed):
    (kiln.folder / "staged").mkdir(exist_ok=True)
    write_model(kiln.folder / "staged/net.onnx", FAMILIES["network"]["network"], seed, "small")


def ask(kiln, *arguments):
    return json.loads(kiln.run(*arguments, "--json").output)


def states(kiln, *tasks):
    return {name: step["state"] for name, step in ask(kiln, "status", *tasks)["steps"].items()}


def causes(kiln, *tasks):
    return {name: step["causes"] for name, step in ask(kiln, "why", *tasks)["steps"].items() if step["causes"]}


def with_action(forecast, *actions):
    return {name for name, step in forecast["steps"].items() if step["action"] in actions}


@pytest.fixture(scope="module")
def original(tmp_path_factory, shared_cache):
    kiln = Kiln(tmp_path_factory.mktemp("built"), shared_cache)
    stage(kiln, 0)
    kiln.registry({"m": MINE, "later": LATER}, targets={"cpu": {"env": {}}}).run()
    return kiln


@pytest.fixture
def built(original, kiln):
    shutil.copytree(original.folder, kiln.folder, dirs_exist_ok=True)
    return kiln


def test_status_of_a_new_model_builds_nothing(kiln):
    result = kiln.registry({"m": TINY, "later": LATER}).fail("status", "--check")
    heading, row, skipped = (line.split() for line in result.output.splitlines()[:3])
    cells = dict(zip(heading[1:], row[1:], strict=True))
    assert cells.pop("fetch") == cells.pop("probe") == "stale"
    assert (set(cells.values()), heading[-1]) == ({"waiting"}, "release")
    assert (result.status, skipped) == (1, ["later", "on", "demand"])
    assert not kiln.build("m").exists()


def test_a_built_model_is_fresh_and_status_imports_nothing_slow(built):
    output = built.run("status", "--check", PYTHONPROFILEIMPORTTIME="1").output
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines() if line.startswith("import time")}
    assert "msgspec" in imported and not imported & {"rich", "numpy", "tinygrad", "jinja2", "doit", "requests"}
    assert built.run("why", "release:m").output == "release:m: fresh\n"


def test_a_changed_model_file_is_the_only_root_cause(built):
    stage(built, 1)
    assert causes(built) == {"fetch:m:network": ["staged/net.onnx changed"]}
    assert states(built)["release:m"] == "waiting"
    assert "staged/net.onnx changed" in built.run("info", "release:m").output


def test_why_names_a_setting_with_both_values(built):
    built.registry({"m": {**MINE, "behavior_version": "v9"}}, targets={"cpu": {"env": {"NUM_CPU_THREADS": 2}}})
    found = causes(built)
    assert found["compile:m:network"] == ["NUM_CPU_THREADS: 1 \u2192 2"]
    assert "behavior_version: unset \u2192 v9" in found["release:m"]
    assert built.run("why").output.count("NUM_CPU_THREADS") == 1


def test_why_counts_the_files_in_which_tinygrad_differs(built):
    package = built.folder / "fork/tinygrad"
    copy_code(Path(tinygrad.__file__).parent, package)
    (package / "added.py").touch()
    (package / "dtype.py").unlink()
    (package / "tensor.py").write_text("# edited")
    built.registry({"m": MINE}, targets={"cpu": {"tinygrad": "fork"}})
    assert "tinygrad: 3 files differ (added.py, dtype.py, tensor.py)" in causes(built)["compile:m:network"]


def test_an_edited_output_is_named_and_would_be_restored_with_nothing_after_it(built):
    (built.build("m") / "network_tinygrad.pkl").write_bytes(b"edited")
    assert causes(built) == {"compile:m:network": ["the output was edited: artifacts/cpu/build/m/network_tinygrad.pkl"]}
    assert ask(built, "dry-run")["steps"] == {"compile:m:network": {"action": "restore", "seconds": 0}}
    assert built.run().ran == {"compile:m:network"}


def test_a_failure_keeps_its_cause_and_log_until_its_input_changes(built):
    (built.folder / "staged/net.onnx").write_text("<!doctype html><html></html>")
    built.fail()
    step = ask(built, "status")["steps"]["fetch:m:network"]
    assert step["state"] == "failed" and (built.folder / step["log"]).is_file()
    assert "staged/net.onnx" in step["causes"][0] and step["causes"][0] in built.run("status").output
    assert 'fetch:m:network<br>failed"]:::failed' in built.run("graph").output
    stage(built, 0)
    assert states(built)["fetch:m:network"] == "stale"


def test_a_dry_run_after_clean_foretells_each_restore_and_changes_nothing(built):
    built.run("clean")
    forecast = ask(built, "--dry-run")
    assert not list(built.build("m").rglob("*.pkl"))
    result = built.run()
    assert "compile:m:network" in result.restored
    assert (with_action(forecast, "run"), with_action(forecast, "restore")) == (result.built, result.restored)


def test_a_dry_run_estimates_from_earlier_timings_and_counts_equal_work_once(built):
    built.registry({"m": MINE, **{name: {"onnx": {"network": "other.onnx"}} for name in "ab"}})
    write_model(built.folder / "other.onnx", FAMILIES["network"]["network"], 987654, "small")
    forecast = ask(built, "dry-run", "-n", "1")
    earlier = built.receipt("compile:m:network")["seconds"]
    assert forecast["steps"]["compile:a:network"] == {"action": "run", "seconds": earlier}
    assert forecast["steps"]["compile:b:network"]["action"] == "restore"
    assert forecast["seconds"] == pytest.approx(sum(step["seconds"] or 0 for step in forecast["steps"].values()))


def test_a_forgotten_group_really_runs_again(built):
    assert ask(built, "forget", "self*:m")["forgotten"] == ["selftest:m:network"]
    forecast = ask(built, "dry-run")
    assert (with_action(forecast, "run"), with_action(forecast, "maybe")) == ({"selftest:m:network"}, {"release:m"})
    assert built.run().built == {"selftest:m:network"}


def test_the_graph_has_every_step_in_its_colour_and_no_implied_edge(built):
    built.run("clean", "selftest")
    graph, dot = ask(built, "graph"), built.run("graph", "--format", "dot").output
    assert graph["steps"] == states(built) | {"release:later": "on demand"}
    assert ["compile:m:network", "validate:m:network"] in graph["edges"]
    assert ["compile:m:network", "release:m"] not in graph["edges"]
    fills = {line.split('"')[1]: line.split('"')[-2] for line in dot.splitlines() if "fillcolor" in line}
    assert len({fills[name] for name in ("fetch:m:network", "selftest:m:network", "release:m", "release:later")}) == 4


@pytest.mark.slow
def test_prune_removes_what_left_the_registry_and_never_a_staged_file(built):
    built.registry({"m": MINE | {"onnx": {"dmonitoring": "staged/net.onnx"}}, "gone": MINE, "source": MINE}).run()
    built.registry({"m": MINE}).run()
    component, notes = built.build("m") / "dmonitoring_tinygrad.pkl", built.release("notes.txt")
    notes.touch()
    staged = built.build("source") / "onnx/network/model.onnx"
    built.registry({"m": MINE, "odd": {"onnx": {"network": str(staged)}, "on_demand": True}})
    assert "would clean artifacts/cpu/release/gone" in built.run("clean", "--prune", "-n").output and component.exists()
    assert "it holds a staged file" in built.run("clean", "--prune").output
    assert not any(path.exists() for path in (component, built.build("gone"), built.release("gone")))
    built.run("status", "--check")
    built.run("clean")
    assert staged.exists() and notes.exists() and (built.folder / "staged/net.onnx").exists()


def test_prune_keeps_a_model_whose_staged_folder_is_away(built):
    built.registry({"m": {"onnx": "unplugged"}})
    assert ask(built, "clean", "--prune")["cleaned"] == []
    assert (built.folder / "artifacts/cpu/receipts/m/compile.network.json").exists()


def test_a_missing_folder_is_a_failure_until_it_is_back(kiln):
    kiln.registry({"m": {"onnx": "staged"}}).fail("fetch:m:vision")
    assert states(kiln, "fetch:m:vision") == {"fetch:m:vision": "failed"}
    kiln.write("staged/driving_vision.onnx", "anything")
    assert states(kiln, "fetch:m:vision") == {"fetch:m:vision": "stale"}


def test_a_dry_run_asks_the_remote_cache(built, tmp_path):
    built.registry({"m": MINE}, cache={"remote": str(tmp_path / "remote"), "push": True}).run()
    built.run("clean")
    built.cache = tmp_path / "empty cache"
    assert {"compile:m:network", "validate:m:network"} <= with_action(ask(built, "dry-run"), "restore")


def test_a_dry_run_of_many_models_gives_each_one_line(kiln):
    kiln.registry({f"m{number}": {"onnx": {"synthetic": "network"}} for number in range(6)})
    lines = kiln.run("dry-run").output
    assert len(lines.splitlines()) < 12 and "m5: would " in lines
