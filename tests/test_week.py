"""The maintainer's week, in the guide's own words, with modelkiln installed far from its checkout.

The car is a `cpu` behind a real SSH server, and the model is tiny. Those are the only departures from the guide.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import downloaders, trees
from tests.support.exporting import HALF_PRECISION, consume
from tests.support.kiln import ROOT, Kiln
from tests.support.shipping import KEYS, write_supercombo
from tests.support.ssh_device import Device, bare_python, needs_sshd

GUIDE = (ROOT / "docs/guide.md").read_text(encoding="utf-8")
LINES = {
    line.partition("  #")[0].strip()
    for block in re.findall(r"^```sh\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)
    for line in block.splitlines()
}
PUBLISH = "modelkiln publish ../site --format starpilot"


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "user.name=Tests", "-c", "user.email=tests@example.org", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def install(origin, folder):
    if not (ROOT / ".git").exists() and origin == "clone":
        pytest.skip("this is no git checkout")
    if origin == "clone":
        git(folder, "clone", ROOT, source := folder / "clone")
    else:
        pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
        (source,) = folder.glob("modelkiln-*.whl")
    pip("install", "--no-deps", "--no-compile", "--target", folder / "installed", source)
    shutil.rmtree(folder / "clone", ignore_errors=True)
    return folder / "installed"


def commit_tinygrad(repository, version):
    shutil.rmtree(repository / "tinygrad", ignore_errors=True)
    shutil.copytree(trees.released(version) / "tinygrad", repository / "tinygrad")
    (repository / ".gitignore").write_text("__pycache__\n")
    git(repository, "init")
    git(repository, "add", "--all")
    git(repository, "commit", "--message", version)
    return git(repository, "rev-parse", "HEAD")


def name_the_car(kiln, device):
    """Adds the guide's keys to what `init` and `add` wrote, and deletes the demo."""
    (keys,) = map(yaml.safe_load, re.findall(r"^```yaml\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE))
    registry = yaml.safe_load((kiln.folder / "models.yaml").read_text())
    keys["targets"]["car"] |= {"extends": "cpu", "ssh": device.ssh}
    keys["models"]["mine"] |= {"onnx": registry["models"]["mine"]["onnx"]}
    keys["models"]["mine"] |= {key: KEYS[key] for key in ("model_size", "cameras")}
    kiln.write("models.yaml", yaml.safe_dump(registry | keys))


@pytest.mark.slow
@needs_sshd
@pytest.mark.parametrize("origin", ["clone", "wheel"])
def test_a_model_reaches_the_fork_before_and_after_a_bump(tmp_path, plain_tinygrad, origin):
    tinygrad, kiln = tmp_path / "my-fork/tinygrad_repo", Kiln(tmp_path / "models", tmp_path / "cache")
    revision = commit_tinygrad(tinygrad, "0.12.0")
    device = Device(tmp_path / "device", bare_python(tmp_path / "python", "numpy"))
    installed = install(origin, tmp_path)
    path = f"{installed}/bin:{Path(sys.executable).parent}:{kiln.environment()['PATH']}"
    kiln.command, kiln.env = ["bash", "-c"], device.env | {"PYTHONPATH": str(installed), "PATH": path}
    assert str(installed) in kiln.python("import pipeline; print(pipeline.__file__)")

    def follow(line, more="", outcome=kiln.run):
        assert line in LINES, f"the guide does not say: {line}"
        return outcome(f"{line} {more}")

    def drive_what_is_published():
        with downloaders.served(tmp_path / "site") as base:
            (data,) = downloaders.starpilot_v26(base, revision).values()
        (folder := tmp_path / revision).mkdir()
        (folder / "mine_driving_tinygrad.pkl").write_bytes(data)
        forks_own = plain_tinygrad | {"PYTHONPATH": str(tinygrad), "CACHEDB": str(folder / "cache.db")}
        assert consume(forks_own, "starpilot", folder, kiln.build("mine", "car") / "onnx", "arena")[0] < HALF_PRECISION

    follow("modelkiln init")
    assert "release:demo" in follow("modelkiln").built
    write_supercombo(kiln.folder / "staged/mine/driving_supercombo.onnx")
    follow("modelkiln add mine staged/mine")
    name_the_car(kiln, device)
    found = follow("modelkiln doctor target=car").output
    assert re.match(r"car +ssh +yes", found), found
    assert "release:mine" in follow("doit").built
    follow("modelkiln verify")
    assert "which no car has" in follow(PUBLISH, outcome=kiln.fail).output
    follow(PUBLISH, "--allow device")
    drive_what_is_published()

    follow("cp -r artifacts/car/release before")
    revision = commit_tinygrad(tinygrad, "0.13.0")
    assert "stale" in follow("doit status").output
    assert re.search(r"tinygrad: \d+ files differ", follow("doit why").output)
    assert re.search(r"would run +compile:mine:supercombo", follow("doit dry-run").output)
    assert "is stale" in follow(PUBLISH, "--allow device", kiln.fail).output
    rebuilt = follow("doit && doit diff --check")
    assert "compile:mine:supercombo" in rebuilt.built and "reference:mine:supercombo" not in rebuilt.built
    assert revision[:12] in rebuilt.output and "the check passed" in rebuilt.output
    (bisect,) = (line for line in LINES if line.startswith("git bisect run "))
    assert "the check passed" in kiln.run(f"cd {tinygrad} && {bisect.removeprefix('git bisect run ')}").output
    follow("doit report")
    follow(PUBLISH, "--allow device")
    drive_what_is_published()
    assert not device.processes() and not git(tinygrad, "status", "--porcelain")
