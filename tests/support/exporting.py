"""What the tests of exports share."""

import ast
import os
import subprocess
import sys
from pathlib import Path

from stages.tools.matrix import models
from tests.support.echo_models import FEATURE_WIDTH, write_echo_models

CAMERAS = ["128x64", "192x96"]
HALF_PRECISION = 3e-2  # of the outputs' root mean square, as in validation


def echo_entry(kiln, family, exports, features=(FEATURE_WIDTH,), **keys):
    """A model that repeats its inputs exactly, so that any fault in its history shows."""
    paths = write_echo_models(kiln.folder / f"{family}_{len(features)}", family, features=features)
    onnx = {component: str(path) for component, path in paths.items()}
    return {"onnx": onnx, "model_size": "16x8", "cameras": CAMERAS, "exports": exports, **keys}


def shrunk_entry(kiln, family, seed=0, **keys):
    """A driving model with the operators of a real one, but with small pictures and a short history."""
    if not (folder := kiln.folder / f"shrunk_{family}_{seed}").exists():
        models.write(folder, family, seed)
    return {"onnx": folder.name, "model_size": "64x32", "cameras": ["128x64"], **keys}


def consume(environment, fork, folder, sources, *container, script="fork_consumer.py"):
    """Runs a consumer in tests/support. Returns its error, and what it printed."""
    command = [sys.executable, "-P", Path(__file__).with_name(script), fork, folder, sources, *container]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": ""} | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    *printed, error = done.stdout.splitlines()
    return float(error), ast.literal_eval(printed[0]) if printed else None
