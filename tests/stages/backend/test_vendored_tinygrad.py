"""Building with a fork's own tinygrad, and its own Python."""

import subprocess
import sys

import pytest

from tests.support.echo_models import write_echo_models
from tests.support.faulty_tinygrad import vendor_tinygrad
from tests.support.kiln import TINY
from tests.support.trees import released

SMALL = {"model_size": "16x8", "cameras": ["64x48"]}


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
    kiln.write("python", f'#!/bin/sh\nPYTHONPATH="{released("0.13.0")}" exec "{sys.executable}" "$@"\n')
    (kiln.folder / "python").chmod(0o755)
    kiln.registry({"m": TINY}, targets={"cpu": {"python": "./python"}}).run()
    assert "1 selftest" in kiln.run("verify").output
    (kiln.folder / "models.yaml").unlink()
    assert "built with another tinygrad" in kiln.fail("verify", kiln.release("m")).output


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.12.0", "0.13.0"])
def test_the_whole_pipeline_works_with_an_older_tinygrad(kiln, version):
    for family in ("split", "stateful"):
        write_echo_models(kiln.folder / family, family)
    models = {
        "split": {"onnx": "split", **SMALL, "container": "arena", "exports": {"starpilot": {"container": "oob"}}},
        "stateful": {"onnx": "stateful", **SMALL, "container": "iq", "fused": True},
    }
    result = kiln.registry(models, **built_with(released(version))).run()
    assert "compiled in full" not in result.output
    assert "together" in kiln.manifest("split")["units"]["policy"]["checks"]["passed"]
    assert kiln.run("verify").output.count("selftests") == 2

    script = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import numpy as np, modelkiln_runtime as runtime
        from tinygrad import Tensor
        for name, zeros in (("split", ()), ("stateful", ("action_t",))):
            model = runtime.load(f"artifacts/cpu/release/{name}", zeros=zeros)
            for number in range(1, 7):
                frame = np.full(runtime.nv12_layout(64, 48).size, number, np.uint8)
                frame = Tensor(frame, device="CPU") if number % 2 else frame  # lazy, and one for both cameras
                outputs = model.step(frame, frame, np.eye(3), np.eye(3), desire=np.zeros(8), traffic_convention=[1, 0])
            print(outputs["echo_img" if name == "split" else "echo_state_img_q"][0, :5].tolist())
    """
    assert kiln.python(script, released(version)).splitlines() == ["[2.0, 6.0]", "[1.0, 2.0, 3.0, 4.0, 5.0]"]
