"""Help, completion, the schema and the nearest name, under both of the program's names."""

import json
import os
import subprocess
import sys
import tomllib

import jsonschema
import pytest
import yaml

from modelkiln import OVERRIDDEN
from pipeline import cli
from pipeline.commands.table import COMMANDS
from tests.support.kiln import ROOT, TINY


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_with_an_example(name, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *handler: None)
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main([name, "--help"])
    assert f"example: modelkiln {COMMANDS[name].example}" in capsys.readouterr().out


def test_doit_takes_our_options_for_its_own_commands_and_lists_ours(kiln):
    kiln.run("init")
    kiln.command = [sys.executable, "-P", "-m", "doit"]
    assert "--prune" in kiln.run("clean", "--help").output
    assert json.loads(kiln.run("info", "--json", "fetch").output)["state"] == "stale"
    listed = kiln.run("--help").output
    assert all(f" {name} " in listed for name in COMMANDS)
    registered = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["doit"]["plugins"]["command"]
    assert registered == {name: f"modelkiln.overrides:{name}" for name in OVERRIDDEN}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("statsu", "status"), ("status --jsno", "--json"), ("why compile:mm", "compile:m"), ("progress=jsn", "json")],
)
def test_a_typo_gets_the_nearest_name(kiln, typed, meant):
    assert f"did you mean {meant}?" in kiln.registry({"m": TINY}).fail(*typed.split()).output


@pytest.mark.parametrize(
    ("line", "word", "expected"),
    [
        ("modelkiln sta", "sta", "status"),
        ("doit why compile:m:n", "n", "network"),
        ("modelkiln target=cu", "cu", "cuda"),
        ("modelkiln clean --pr", "--pr", "--prune"),
    ],
)
def test_bash_completes_commands_tasks_values_and_options(kiln, line, word, expected):
    kiln.registry({"m": TINY}).write("bin/modelkiln", f'#!/bin/sh\nexec "{sys.executable}" -P -m pipeline "$@"\n')
    (kiln.folder / "bin/modelkiln").chmod(0o755)
    script = 'eval "$(modelkiln tabcompletion)"; COMP_LINE=$1 COMP_POINT=${#1}\n'
    script += '_modelkiln ${1%% *} "$2"; echo ${COMPREPLY[@]}'
    env = kiln.environment(PATH=f"{kiln.folder}/bin:{os.environ['PATH']}")
    offered = subprocess.check_output(["bash", "-c", script, "-", line, word], cwd=kiln.folder, env=env, text=True)
    assert offered.split() == [expected]


def test_the_schema_agrees_with_the_loader(kiln):
    schema = json.loads(kiln.run("schema").output)
    jsonschema.Draft202012Validator.check_schema(schema)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert is_valid(yaml.safe_load((ROOT / "models.yaml").read_text()))
    model = {"onnx": {"synthetic": "split"}, "behavior_version": 15, "limits": None}
    model["exports"] = [{"starpilot": {"container": "oob"}}, "iq_warp"]
    settings = {"x-anchors": 1, "cameras": "1928x1208", "targets": {"car": {"extends": "qcom", "env": {"IMAGE": 2}}}}
    kiln.registry({"m": model}, **settings).run("list")
    assert is_valid({"version": 1, "models": {"m": model}, **settings})
    for fault in ({"fuse": True}, {"cameras": ["wide"]}, {"exports": ["star"]}, {"exports": {"starpilot": {"x": 1}}}):
        assert not is_valid({"version": 1, "models": {"m": model | fault}})
