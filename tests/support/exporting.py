"""What the tests of exports share."""

import ast
import os
import subprocess
import sys
from pathlib import Path

from tests.support.echo_models import FEATURE_WIDTH, write_echo_models

CAMERAS = ["128x64", "192x96"]
HALF_PRECISION = 3e-2  # of the outputs' root mean square, as in validation


def echo_entry(kiln, family, exports, features=(FEATURE_WIDTH,), **keys):
    """A model that repeats its inputs exactly, so that any fault in its history shows."""
    paths = write_echo_models(kiln.folder / f"{family}_{len(features)}", family, features=features)
    onnx = {component: str(path) for component, path in paths.items()}
    return {"onnx": onnx, "model_size": "16x8", "cameras": CAMERAS, "exports": exports, **keys}


def consume(environment, fork, folder, sources, *container, script="fork_consumer.py"):
    """Runs a consumer in tests/support. Returns its error, and what it printed."""
    command = [sys.executable, "-P", Path(__file__).with_name(script), fork, folder, sources, *container]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": ""} | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    *printed, error = done.stdout.splitlines()
    return float(error), ast.literal_eval(printed[0]) if printed else None


def layout(name, **options):
    return {"openpilot": {"layout": name, **options}}


# By name: the family, the exports, and the fork in layout_consumer.py with its arguments.
LAYOUTS = {
    "generic": ("stateful", ["openpilot"], "generic"),
    "generic_big": ("stateful", layout("generic", container="oob", big=True), "generic", "oob", "big_"),
    "bare": ("split", layout("bare"), "bare"),
    "ring": ("split", layout("ring"), "ring"),
    "ring_in_place": ("split", layout("ring", in_place=True), "ring", "in place"),
    "warp_history": ("split", layout("warp_history"), "warp_history"),
    "supercombo": ("supercombo", layout("supercombo"), "supercombo"),
    "iq_3": ("supercombo", {"iq_egpu": {"format": 3}}, "iq"),
    "iq_4": ("stateful", {"iq_egpu": {"format": 4}}, "iq"),
    "iq_5": ("stateful", {"iq_egpu": {"format": 5}}, "iq"),
    "sunny_split": ("split", ["sunnypilot"], "sunnypilot"),
    "sunny_multi": ("multi_policy", ["sunnypilot"], "sunnypilot"),
    "sunny_supercombo": ("supercombo", ["sunnypilot"], "sunnypilot"),
    "sunny_20hz": ("supercombo_20hz", ["sunnypilot"], "sunnypilot"),
    "sunny_run_model": ("supercombo", {"sunnypilot": {"run_model": True}}, "sunnypilot"),
    # For a stateful model sunnypilot has warps of its own, which are openpilot's.
    "sunny_stateful": ("stateful", ["sunnypilot", "openpilot"], "sunnypilot"),
    "sptg_split": ("split", {"sunnypilot": {"container": "sptg"}}, "sunnypilot", "sptg"),
    "sptg_supercombo": ("supercombo", {"sunnypilot": {"container": "sptg"}}, "sunnypilot", "sptg"),
    "sptg_stateful": ("stateful", {"sunnypilot": {"container": "sptg"}, "openpilot": {}}, "sunnypilot", "sptg"),
}


def layout_error(kiln, environment, fork, *options, target="cpu"):
    """Of the release of the model `m`, in the hands of layout_consumer.py."""
    folders = kiln.release("m", target), kiln.build("m", target) / "onnx"
    return consume(environment, fork, *folders, *options, script="layout_consumer.py")[0]
