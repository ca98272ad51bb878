"""One registry with a list of targets."""

import importlib.metadata
import json

import pytest

from modelkiln_runtime.errors import KilnError
from pipeline.project import projects
from pipeline.registry.load import load
from pipeline.variables import Variables
from tests.support.kiln import TINY

TARGETS = {"target": ["car", "egpu"], "targets": {"car": {"extends": "cpu"}, "egpu": {"extends": "cpu"}}}
MODELS = {"both": TINY, "big": TINY | {"targets": ["egpu"]}}


def test_each_project_has_only_its_own_models(kiln):
    targets = TARGETS["targets"] | {"like_car": {"extends": "car"}}
    registry = load(kiln.registry(MODELS, **TARGETS | {"targets": targets}).folder)

    def models(target):
        found = projects(registry, Variables(target=target))
        return {each.target.name: {step.model for step in each.plan.steps.values()} for each in found}

    assert models(None) == {"car": {"both"}, "egpu": {"both", "big"}}
    assert models("like_car,cpu,cpu") == {"like_car": {"both"}, "cpu": {"both", "big"}}


@pytest.mark.parametrize(
    ("models", "settings", "complaint"),
    [
        ({}, {"target": ["cpu", "cdua"]}, "models.yaml:5: target: there is no target cdua: did you mean cuda"),
        ({}, {"target": []}, "target: must be a name .* or a list of one or more names"),
        ({"m": TINY | {"targets": ["car"]}}, {}, "models.m.targets: there is no target car"),
        ({"m": TINY | {"targets": []}}, {}, "models.m.targets: must be"),
    ],
)
def test_a_wrong_list_of_targets_is_refused(kiln, models, settings, complaint):
    with pytest.raises(KilnError, match=complaint):
        load(kiln.registry(models, **settings).folder)


@pytest.mark.slow
def test_commands_cover_every_target_that_has_the_task(kiln):
    kiln.registry(MODELS, **TARGETS)
    assert kiln.run("fetch:big").output.startswith("[egpu]\n") and not kiln.build("big", "car").exists()
    assert kiln.fail("status", "--check", "fetch").output.count("steps: ") == 2
    assert "U fetch:big:network" in (listed := kiln.run("list", "-s", "fetch").output) and "R fetch:both" in listed
    lines = [json.loads(line) for line in kiln.run("fetch", "progress=json").output.splitlines()]
    assert [(line["fraction"], line["ok"]) for line in lines if line["event"] == "end"] == [(0.5, True), (1, True)]
    assert [line["fraction"] for line in lines] == sorted(line["fraction"] for line in lines)
    for words in (["status", "--check", "fetch"], ["why"], ["dry-run"], ["report", "--quick"], ["clean", "-n"]):
        together = json.loads(kiln.run(*words, "--json").output)
        assert list(together["targets"]) == ["car", "egpu"]
    assert json.loads(kiln.run("clean", "-n", "--json", "target=egpu").output) == {
        "version": 1,
        **together["targets"]["egpu"],
    }
    assert kiln.run("forget", "fetch:big").output == "[egpu]\nforgot fetch:big:network\n"
    kiln.registry({"big": MODELS["big"]}, **TARGETS).run("clean", "--prune")
    assert not (kiln.build("both", "car") / "onnx").exists()


def test_a_command_says_which_target_it_lacks(kiln):
    kiln.registry(MODELS, **TARGETS)
    assert "works on one target: add target=car or target=egpu" in kiln.fail("graph").output
    assert "fetch:big:network" in kiln.run("graph", "fetch:big").output
    assert "big is for another target: add target=egpu" in kiln.fail("release:big", "target=car").output
    assert "did you mean release:big" in kiln.fail("release:bigg").output


def test_a_failed_target_stops_the_next_unless_it_is_to_continue(kiln):
    kiln.registry({"gone": {"onnx": "gone.onnx", "targets": "car"}, "big": MODELS["big"]}, **TARGETS)
    assert "[egpu]" not in kiln.fail("fetch").output
    last = json.loads(kiln.fail("--continue", "fetch", "progress=json").output.splitlines()[-1])
    assert last["ok"] and last["fraction"] < 1 and kiln.build("big", "egpu").exists()


@pytest.mark.slow
def test_a_target_that_cannot_build_does_not_hold_up_the_next_with_continue(kiln):
    kiln.registry({"both": TINY}, target=["car", "cpu"], targets={"car": {"extends": "cpu", "tinygrad": "nowhere"}})
    result = kiln.fail("--continue", "probe:both", "-o", "out.txt")
    assert (result.status, "nowhere" in result.output) == (1, True)
    assert (kiln.folder / "out.txt").read_text().startswith("[car]\n[cpu]\n") and kiln.receipt("probe:both")


def test_the_version_names_tinygrads_too(kiln):
    assert kiln.run("--version").output.split()[2:] == ["tinygrad", importlib.metadata.version("tinygrad")]


@pytest.mark.slow
def test_a_users_task_waits_for_every_target(kiln):
    dodo = "import modelkiln\nmodelkiln.hand_over()\n"
    dodo += "def task_look():\n    return {'actions': ['ls artifacts/*/build/* > seen'], 'task_dep': ['fetch']}\n"
    kiln.registry(MODELS, **TARGETS).write("dodo.py", dodo).run("look")
    assert (kiln.folder / "seen").read_text().count("onnx") == 3


@pytest.mark.slow
def test_diff_fails_if_any_target_moved(kiln):
    kiln.registry(MODELS, **TARGETS).run()
    kiln.registry(MODELS | {"big": {"onnx": {"synthetic": "network", "seed": 5}, "targets": "egpu"}}, **TARGETS).run()
    found = json.loads(kiln.fail("diff", "--check", "--json").output)["targets"]
    assert (found["car"]["problems"], list(found["egpu"]["models"])) == ([], ["big"])
    assert kiln.fail("diff", "--check", "target=egpu,car").output.endswith("\nthe check failed for egpu\n")
