"""What the first release gave a user must keep working. Never make these files anew: add others.

tests/format_1_project holds what `init` wrote (artifacts/.gitignore under the name gitignore), a registry with its
staged files, its releases for three targets, both catalogs, JSON output, and the public surface.
"""

import json
import re
import shutil
import subprocess
import sys

import jsonschema
import pytest
import yaml

import modelkiln_runtime
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.run import host
from pipeline.commands.table import COMMANDS
from pipeline.variables import MEANINGS
from tests.support.devices import needs_opencl
from tests.support.kiln import ROOT, Kiln

STORED = ROOT / "tests/format_1_project"
SURFACE = json.loads((STORED / "surface.json").read_text())
RELEASES = sorted(path.parent for path in STORED.glob("releases/*/*/manifest.json"))
on_x86 = pytest.mark.skipif(host.machine() != "x86_64", reason="it holds x86-64 code")


def stored(name):
    return json.loads((STORED / name).read_text())


def lost(old, new, where=""):
    """The keys of `old`, at any depth, that `new` lacks or gives another type. Keys may be added."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{where}/{key}" for key in old.keys() - new.keys()]
        return gone + [name for key in old.keys() & new.keys() for name in lost(old[key], new[key], f"{where}/{key}")]
    if isinstance(old, list) and isinstance(new, list):
        return [name for pair in zip(old, new, strict=False) for name in lost(*pair, f"{where}/*")]
    return [] if old is None or type(old) is type(new) or {type(old), type(new)} == {int, float} else [where]


@pytest.fixture(scope="module")
def project(tmp_path_factory, shared_cache):
    """As its user left it, after the changelog's upgrade step, and driven through doit."""
    kiln = Kiln(tmp_path_factory.mktemp("released"), shared_cache)
    shutil.copytree(STORED / "init", kiln.folder, dirs_exist_ok=True)
    shutil.copytree(STORED / "staged", kiln.folder / "staged")
    shutil.copy(STORED / "models.yaml", kiln.folder)
    for step in re.findall(r"^ *```sh\n(.*?)^ *```", (ROOT / "CHANGELOG.md").read_text(), re.DOTALL | re.MULTILINE):
        subprocess.run(["sh", "-ec", step], cwd=kiln.folder, check=True)
    kiln.command = [sys.executable, "-m", "doit"]
    return kiln


def test_a_lost_or_retyped_key_is_noticed():
    old = {"models": [{"id": "a", "size": 1}], "version": 1}
    assert lost(old, {"models": [{"id": "b", "size": 2, "more": 3}], "version": 1}) == []
    assert sorted(lost(old, {"models": [{"size": "1"}], "version": 1})) == ["/models/*/id", "/models/*/size"]


def test_every_command_flag_variable_and_runtime_name_is_still_there():
    assert SURFACE["commands"].keys() <= COMMANDS.keys()
    for name, flags in SURFACE["commands"].items():
        assert set(flags) <= set(COMMANDS[name].load().flags), name
    assert set(SURFACE["variables"]) <= MEANINGS.keys()
    assert [name for name in SURFACE["runtime"] if not hasattr(modelkiln_runtime, name)] == []


def test_every_task_is_still_there(project):
    assert set(SURFACE["tasks"]) <= set(project.run("list", "--all", "--quiet").output.split())


def test_every_registry_key_is_still_there(project):
    schema = json.loads(project.run("schema").output)
    today = [set(kind.get("properties", ())) for kind in (schema, *schema["$defs"].values())]
    assert [name for name, keys in SURFACE["registry_keys"].items() if not any(set(keys) <= s for s in today)] == []
    for registry in ("models.yaml", "init/models.yaml"):
        jsonschema.validate(yaml.safe_load((STORED / registry).read_text()), schema)


def test_the_paths_that_users_files_name_are_imported_after_the_upgrade_step(project):
    script = """
        import configparser, pkgutil, sys
        (config := configparser.ConfigParser()).read(sys.argv[1])
        names = ["modelkiln:hand_over", "modelkiln:main", "modelkiln_runtime.thneed:Thneed"]
        names += ["stages.export.format:PickleExport"]
        print(all(map(callable, map(pkgutil.resolve_name, names))))
        for name, place in config["COMMAND"].items():
            assert getattr(pkgutil.resolve_name(place.partition(":")[0]), name).get_name() == name
    """
    assert project.python(script, "doit.cfg") == "True\n"


def test_doit_still_takes_our_options_there(project):
    assert json.loads(project.run("clean", "--json", "-n", "fetch:conv").output)["dry_run"] is True
    assert "fetch:dm:dmonitoring" in project.run("-n", "1", "-r", "executed-only", "-a", "fetch:dm").output
    for name in SURFACE["refused"]:
        assert project.fail(name).status == 2


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_each_release_opens_whole(folder):
    written = json.loads((folder / "manifest.json").read_text())
    with Release(folder) as release:
        manifest = release.manifest
        assert [problem for name in manifest.files for problem in release.problems(name)] == []
    assert (set(manifest.files), set(manifest.units)) == (set(written["files"]), set(written["units"]))
    assert set(manifest.exports) == set(written.get("exports", ()))
    assert manifest.toolchain.cross == (folder.name == "crossed")


def test_they_are_compared(kiln):
    for target in ("cpu", "opencl", "qcom"):
        folder = STORED / "releases" / target
        assert kiln.run("diff", folder, folder).output.count("bit-identical") == len(list(folder.iterdir()))


@on_x86
def test_each_export_still_passes_its_selftests(kiln):
    """Under the tinygrad that made them, which is 0.14.0."""
    lines = kiln.run("verify", STORED / "releases/cpu").output.splitlines()
    assert len([line for line in lines if "selftest" in line]) == 5


@needs_opencl
def test_the_thneed_file_still_computes_its_model(kiln):
    script = """
        import sys, numpy, onnxruntime
        from modelkiln_runtime.thneed import Thneed
        session = onnxruntime.InferenceSession(sys.argv[2])
        (given,) = session.get_inputs()
        inputs = {given.name: numpy.random.default_rng(7).uniform(-1, 1, given.shape).astype("float32")}
        print(abs(Thneed(sys.argv[1])(**inputs)["outputs"] - session.run(None, inputs)[0]).max())
    """
    thneed = STORED / "releases/opencl/conv/thneed/conv_network.thneed"
    assert float(kiln.python(script, thneed, STORED / "staged/conv.onnx")) < 1e-4


@pytest.mark.slow
def test_built_again_it_gives_the_same_files_and_keys(project):
    shutil.copytree(STORED / "releases/cpu", project.release(""))
    assert "kept" not in project.run().output
    for folder in STORED.glob("releases/cpu/*"):
        built = project.release(folder.name)
        assert [path for path in folder.rglob("*") if not (built / path.relative_to(folder)).exists()] == []
        assert lost(json.loads((folder / "manifest.json").read_text()), project.manifest(folder.name)) == []
    for command in ("status", "why", "dry-run"):
        assert lost(stored(f"json/{command}.json"), json.loads(project.run(command, "--json").output)) == []
    project.run("catalog", "--base-url", "https://example.org/models")
    for name in ("catalog.json", "catalog_starpilot.json"):
        old, new = stored(f"releases/{name}"), json.loads((project.folder / "artifacts/cpu" / name).read_text())
        assert (lost(old, new), len(new["models"])) == ([], len(old["models"]))
