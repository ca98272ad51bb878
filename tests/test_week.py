"""The maintainer's week, in the guide's own words, with modelkiln installed far from its checkout.

The comma device and its eGPU are both a `cpu` behind a real SSH server, the stores are folders, and the models are
tiny. Those are the only departures from the guide.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.stages.footage.test_logs import write_segment
from tests.support import downloaders, trees, workflows
from tests.support.exporting import HALF_PRECISION, consume
from tests.support.kiln import ROOT, Kiln, copy_code
from tests.support.shipping import KEYS, write_supercombo
from tests.support.ssh_device import Device, bare_python, needs_sshd

GUIDE = (ROOT / "docs/guide.md").read_text(encoding="utf-8")
LINES = {
    line.partition("  #")[0].strip()
    for block in re.findall(r"^```sh\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)
    for line in block.splitlines()
}
PUBLISH, VERIFY = "modelkiln publish $SITE --format starpilot", "modelkiln verify $URL --format starpilot"
INSTALL = "modelkiln install mine --to /data/models target=car"
SEGMENT = "/data/media/0/realdata/0000002a--5f3c1d9e07--3"
FORKS, EGPU_BUNDLES = ("starpilot", "sunnypilot"), "driving_models_chestnut_v32.json"
BUNDLE = {"generation": "12", "environment": "release", "minimum_selector_version": "20", "index": 0}
CATALOGS = {
    "model_names_v26.json": {
        "generation": "v26",
        "models": [{"id": "mine", "version": "v15"}, {"id": "large", "version": "v15", "uses_external_gpu": True}],
    },
    "driving_models_v26.json": {"bundles": [BUNDLE | {"short_name": "SUN", "ref": "1" * 40}]},
    EGPU_BUNDLES: {"bundles": [BUNDLE | {"short_name": "MOON", "ref": "2" * 40, "is_big": True}]},
}


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "user.name=Tests", "-c", "user.email=tests@example.org", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def install(folder):
    """From a clone if there can be one, so that a file which was never committed is missed."""
    source = folder / "modelkiln" if (ROOT / ".git").exists() else ROOT
    if source != ROOT:
        git(folder, "clone", ROOT, source)
    pip("install", "--no-deps", "--no-compile", "--target", folder / "installed", source)
    shutil.rmtree(folder / "modelkiln", ignore_errors=True)
    return folder / "installed"


def commit(repository, message):
    git(repository, "init")
    git(repository, "add", "--all")
    git(repository, "commit", "--message", message)
    return git(repository, "rev-parse", "HEAD")


def commit_tinygrad(repository, version):
    shutil.rmtree(repository / "tinygrad", ignore_errors=True)
    copy_code(trees.released(version) / "tinygrad", repository / "tinygrad")
    (repository / ".gitignore").write_text("__pycache__\n")
    return commit(repository, version)


def name_the_car(kiln, device, remote, url):
    """Writes the guide's registry. tinygrad never opens the eGPU that DEV lists second, but the catalogs go by it."""
    (registry,) = map(yaml.safe_load, re.findall(r"^```yaml\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE))
    for target in registry["targets"].values():
        target |= {"extends": "cpu", "ssh": device.ssh}
    registry["targets"]["egpu"]["env"] = {"DEV": "CPU;USB+AMD"}
    registry["defaults"] |= {key: KEYS[key] for key in ("model_size", "cameras")}
    kiln.write("models.yaml", yaml.safe_dump(registry | {"cache": {"remote": remote}, "catalog": {"base_url": url}}))


def follow(kiln, line, more="", changes={}, fails=False):  # noqa: B006
    assert line in LINES, f"the guide does not say: {line}"
    for theirs, ours in changes.items():
        line = line.replace(theirs, ours)
    return (kiln.fail if fails else kiln.run)(f"{line} {more}")


def download(url, revision):
    small, large = (downloaders.sunnypilot(url, 20, *name) for name in ((), (f"docs/{EGPU_BUNDLES}",)))
    listed = downloaders.starpilot_v26(url, revision)
    assert ({*listed}, {*small}, {*large}) == ({"mine", "large"}, {"SUN"}, {"MOON"})
    return listed | small | large


@pytest.fixture
def url(tmp_path):
    with downloaders.served(tmp_path / "site") as address:
        yield address


@pytest.mark.slow
@needs_sshd
def test_both_forks_catalogs_are_brought_in_bumped_published_by_a_clone_and_rolled_back(tmp_path, plain_tinygrad, url):
    fork, clone = tmp_path / "my-fork", tmp_path / "clone"
    kiln, tinygrad = Kiln(fork / "models", tmp_path / "cache"), fork / "tinygrad_repo"
    first = commit_tinygrad(tinygrad, "0.13.0")
    device, installed = Device(tmp_path / "device", bare_python(tmp_path / "python", "numpy")), install(tmp_path)
    path = f"{installed}/bin:{Path(sys.executable).parent}:{kiln.environment()['PATH']}"
    kiln.command, kiln.code = ["bash", "-c"], installed
    kiln.env = device.env | {"PYTHONPATH": str(installed), "PATH": path, "SITE": str(tmp_path / "site"), "URL": url}
    kiln.env |= {"MODELKILN_PUSH": "true", "MODELKILN_SIGNING_KEY": "the key"}
    assert str(installed) in kiln.python("import pipeline; print(pipeline.__file__)")

    def assert_drives(files, revision):
        (folder := tmp_path / revision).mkdir()
        (folder / "mine_driving_tinygrad.pkl").write_bytes(files["mine"])
        forks_own = plain_tinygrad | {"PYTHONPATH": str(tinygrad), "CACHEDB": str(folder / "cache.db")}
        assert consume(forks_own, "starpilot", folder, kiln.build("mine", "car") / "onnx", "arena")[0] < HALF_PRECISION

    follow(kiln, "modelkiln init")
    for model, prefix in {"mine": "", "large": "big_", "SUN": "", "MOON": "big_"}.items():
        write_supercombo(kiln.folder / f"staged/{model}/{prefix}driving_supercombo.onnx")
    name_the_car(kiln, device, str(tmp_path / "remote"), url)
    for name, catalog in CATALOGS.items():
        kiln.write(name, json.dumps(catalog))
        follow(kiln, f"modelkiln add --catalog {name} --format {FORKS['bundles' in catalog]}")
    found = follow(kiln, "modelkiln doctor target=car").output
    assert re.match(r"car +ssh +yes", found), found
    assert follow(kiln, "doit").built >= {"release:mine", "release:large", "release:SUN", "release:MOON"}
    assert follow(kiln, "modelkiln verify").output.count("selftests") == 4
    write_segment(device.root / SEGMENT.lstrip("/"), [], range(2))
    follow(kiln, f"modelkiln infer mine new {SEGMENT} target=car", changes={"new /": f"SUN {device.root}/"})
    assert "SUN" in (kiln.folder / "artifacts/car/infer/compare.html").read_text(encoding="utf-8")
    on_the_car = {"/data/models": str(models := device.root / "data/models")}
    follow(kiln, INSTALL, changes=on_the_car)
    tried = (models / "mine_driving_tinygrad.pkl").read_bytes()
    follow(kiln, f"{INSTALL} --undo", changes=on_the_car)
    assert not any(models.iterdir())
    assert "which no car has" in follow(kiln, PUBLISH, fails=True).output
    for name in FORKS:
        follow(kiln, PUBLISH, "--allow device", {"starpilot": name})
    before = download(url, first)
    assert before["mine"] == tried
    assert_drives(before, first)

    follow(kiln, "cp -r artifacts/car/release before")
    second = commit_tinygrad(tinygrad, "0.14.0")
    assert "stale" in follow(kiln, "doit status").output
    assert re.search(r"tinygrad: \d+ files differ", follow(kiln, "doit why").output)
    assert re.search(r"would run +compile:mine:", follow(kiln, "doit dry-run").output)
    assert "another tinygrad" in follow(kiln, PUBLISH, "--allow device", fails=True).output
    rebuilt = follow(kiln, "doit && doit diff --check")
    stages = {step.partition(":")[0] for step in rebuilt.built}
    assert {"compile", "release"} <= stages
    assert "reference" not in stages and second[:12] in rebuilt.output and "the check passed" in rebuilt.output
    (bisect,) = (line for line in LINES if line.startswith("git bisect run "))
    assert "the check passed" in kiln.run(f"cd {tinygrad} && {bisect.removeprefix('git bisect run ')}").output
    follow(kiln, 'doit report --markdown >> "$GITHUB_STEP_SUMMARY"', changes={"$GITHUB_STEP_SUMMARY": "summary.md"})
    assert not device.processes() and not git(tinygrad, "status", "--porcelain")

    (fork / ".gitignore").write_text("tinygrad_repo\nbefore\n__pycache__\n")
    git(fork, "init")
    follow(kiln, "modelkiln init --ci github")
    commit(fork, "Bump tinygrad")
    git(tmp_path, "clone", fork, clone)
    git(tmp_path, "clone", tinygrad, clone / "tinygrad_repo")
    device.unplug()
    runner = Kiln(clone / "models", tmp_path / "runners-cache")
    runner.command, runner.code, runner.env = kiln.command, installed, kiln.env
    for_a_cpu = 'modelkiln() { command modelkiln ${1:+"$1" --allow device} "${@:2}"; }\n'
    for name in FORKS:
        given = {"vars.MODELKILN_DESTINATION": kiln.env["SITE"], "vars.MODELKILN_FORMAT": name}
        given["secrets.MODELKILN_SIGNING_KEY"] = kiln.env["MODELKILN_SIGNING_KEY"]
        job = workflows.run_step(runner, clone, "publish", "Restore", given, for_a_cpu)
        assert job.status == 0 and "last seen on" in job.output, job.output
        follow(runner, VERIFY, changes={"starpilot": name})
    assert not git(clone, "status", "--porcelain", "--untracked-files=no")
    after = download(url, second)
    assert all(after[model] != before[model] for model in before)
    assert_drives(after, second)

    for name in FORKS:
        follow(kiln, f"{PUBLISH} --rollback", changes={"starpilot": name})
    assert download(url, first) == before
    write_supercombo(kiln.folder / "downloads/new/driving_supercombo.onnx")
    follow(kiln, "modelkiln add new downloads/new --set exports=starpilot --set behavior_version=v15")
