"""Building with a fork's own tinygrad, and its own Python."""

import subprocess

import pytest

from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.kiln import TINY
from tests.support.ssh_device import bare_python
from tests.support.trees import released


def built_with(folder):
    return {"targets": {"cpu": {"tinygrad": str(folder)}}}


def test_a_vendored_tinygrad_is_known_by_its_content_and_its_commit(kiln):
    fork = vendor_tinygrad(kiln.folder / "fork", addition="")
    git = ["git", "-C", fork, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "vendor"], check=True)
    kiln.registry({"m": TINY}, **built_with("fork")).run()
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert kiln.manifest("m")["tinygrad_commit"] == commit

    kiln.write("fork/tinygrad/__pycache__/other.cpython-312.pyc", "")
    assert not kiln.run().ran

    with (fork / "tinygrad/tensor.py").open("a") as file:
        file.write("\nraise SystemError('the vendored tree ran')\n")
    assert "the vendored tree ran" in kiln.fail().output


def test_a_tinygrad_or_python_that_is_not_there_is_named(kiln):
    assert "no tinygrad/__init__.py there" in kiln.registry({"m": TINY}, **built_with("fork")).fail().output
    kiln.registry({"m": TINY}, targets={"cpu": {"python": "./venv/python"}})
    assert "venv/python, which is not there" in kiln.fail().output


@pytest.mark.slow
def test_a_targets_python_builds_with_the_tinygrad_that_it_has(kiln):
    python = bare_python(kiln.folder / "bare", "numpy", "onnx", "ml_dtypes", "protobuf", "onnxruntime", "packaging")
    kiln.write("python", f'#!/bin/sh\nPYTHONPATH="{released("0.13.0")}" exec "{python}" "$@"\n')
    (kiln.folder / "python").chmod(0o755)
    kiln.registry({"m": TINY}, targets={"cpu": {"python": "./python"}}).run()
    assert "1 selftest" in kiln.run("verify").output
    (kiln.folder / "models.yaml").unlink()
    assert "built with another tinygrad" in kiln.fail("verify", kiln.release("m")).output


def test_a_bump_repeats_no_fetch_prepare_or_reference(kiln):
    def steps_under(folder):
        built = kiln.registry({"m": {"onnx": {"synthetic": "split"}}}, **built_with(folder)).run("prepare", "reference")
        return {step.partition(":")[0] for step in built.ran}

    assert steps_under(released("0.12.0")) == {"fetch", "metadata", "prepare", "reference"}
    assert steps_under(released("0.13.0")) == {"metadata"}
