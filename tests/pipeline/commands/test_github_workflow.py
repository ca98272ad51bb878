"""The workflow that `init --ci github` writes. tests/test_week.py runs its job that publishes."""

import os
import shutil
import subprocess

import pytest
import yaml

from pipeline.commands import github_workflow
from tests.support.kiln import ROOT, TINY, Kiln, copy_code
from tests.support.workflows import PATH, run_step

TOOLS = f"/opt/modelkiln/actionlint/bin:{os.environ['PATH']}"  # where .ci/install-system puts actionlint
ODD_NAME = "-my 'models' $(touch ran) ${{ secrets.X }}: #é%{setup}"
COMMIT = "0" * 40


@pytest.fixture
def odd_kiln(tmp_path, shared_cache):
    (tmp_path / "fork/.git").mkdir(parents=True)
    return Kiln(tmp_path / "fork" / ODD_NAME, shared_cache)


@pytest.mark.skipif(not shutil.which("actionlint", path=TOOLS), reason="needs actionlint")
def test_actionlint_accepts_it_and_finds_a_planted_fault(odd_kiln):
    odd_kiln.run("init", "--ci", "github")
    workflow = odd_kiln.folder.parent / PATH

    def lint():
        return subprocess.run(["actionlint", workflow], env={"PATH": TOOLS}, capture_output=True, text=True)

    assert (found := lint()).returncode == 0, found.stdout + found.stderr
    workflow.write_text(workflow.read_text().replace("github.ref_type", "github.ref_kind"))
    assert "ref_kind" in lint().stdout


def test_an_existing_project_gets_only_the_workflow_and_an_existing_workflow_is_kept(kiln):
    kiln.registry({"m": TINY}).run("init", "--ci", "github")
    assert sorted(os.listdir(kiln.folder)) == [".github", "models.yaml"]
    assert "secrets" not in str(yaml.safe_load((kiln.folder / PATH).read_text())["jobs"]["validate"])
    kiln.write(PATH, "edited")
    assert "already" in kiln.fail("init", "--ci", "github").output
    assert (kiln.folder / PATH).read_text() == "edited"


@pytest.mark.parametrize(
    ("remote", "url"),
    [
        ("https://me:secret@example.org/me/kiln.git", "https://example.org/me/kiln.git"),
        ("git@example.org:me/kiln.git", "https://example.org/me/kiln.git"),
        ("ssh://git@example.org:2222/me/kiln", "https://example.org/me/kiln"),
        ("/home/me/kiln", None),
        ("file:///home/me/kiln", None),
    ],
)
def test_the_source_has_no_login_and_no_local_path(remote, url):
    assert github_workflow._git_url(remote, COMMIT) == (url and f"git+{url}@{COMMIT}")


@pytest.mark.slow
def test_it_installs_a_checkout_within_the_repository(kiln):
    ours = ("modelkiln", "modelkiln_runtime", "pipeline", "stages")
    (checkout := kiln.folder / "third party").mkdir()
    for name in (*ours, "pyproject.toml", "README.md"):
        (copy_code if name in ours else shutil.copy)(ROOT / name, checkout / name)
    kiln.code = checkout
    kiln.run("init", "--ci", "github")
    apart = 'python() { command python "$@" --no-deps --no-compile --target installed; }\n'
    installed = run_step(kiln, kiln.folder, "validate", "Install modelkiln", before=apart, LIBRARIES="")
    assert installed.status == 0 and "does not provide the extra" not in installed.output, installed.output
    assert (kiln.folder / "installed/pipeline/commands/github_workflow.yml").is_file()


@pytest.mark.slow
def test_a_pull_request_is_validated_on_the_cars_kernels_and_fails_with_a_report(odd_kiln):
    fork, summary = odd_kiln.folder.parent, odd_kiln.folder.parent / "summary.md"
    odd_kiln.run("init", "--ci", "github")
    odd_kiln.registry({"m": TINY}, target="cpu", cache={"remote": "remote", "push": True})
    passed = run_step(odd_kiln, fork, "validate", "Validate")
    assert passed.status == 0 and "validate:m:network" in passed.ran, passed.output
    assert "**passed**" in summary.read_text() and "modelkiln: qcom" in summary.read_text()
    assert not (odd_kiln.folder / "remote").exists() and not list(fork.rglob("ran"))

    odd_kiln.registry({"m": TINY | {"limits": {"kernels": 1}}}, target="car", targets={"car": {"extends": "qcom"}})
    assert run_step(odd_kiln, fork, "validate", "Validate").status == 1
    assert all(text in summary.read_text() for text in ("**failed**", "modelkiln: car", "validate:m:network"))
