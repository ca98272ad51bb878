"""What a build would make of each of many graphs, found out by `graph_process`."""

import json
import os
import pickle
import subprocess
import sys

import onnx
from msgspec.structs import replace

from pipeline.registry.targets import BUILT_IN
from pipeline.target.environment import settings
from pipeline.target.target import Target
from tests.support.kiln import ROOT


def write_case(folder, model, inputs, outputs):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    (folder / "case.pkl").write_bytes(pickle.dumps((inputs, outputs)))
    return folder


def verdicts(folders, env, tinygrad, optimized=None, target="cpu"):
    """By folder name: "right", or words that begin with "wrong", "crash", "refused at" or "exception at" a stage.

    Any target but `cpu` is built without its device.
    """
    entry = replace(BUILT_IN[target], optimize=optimized, cross=target != "cpu", tinygrad=str(tinygrad))
    target = Target(target, entry)
    command = [sys.executable, "-m", "tests.support.graph_process", pickle.dumps(target).hex()]
    env = os.environ | env | (settings(target) if target.cross else {})
    env |= {"PYTHONPATH": os.pathsep.join(map(str, (tinygrad, ROOT)))}
    env |= {"NUM_CPU_THREADS": "1", "CPU_COUNT": "1", "OPENBLAS_NUM_THREADS": "1"}
    found = {}
    while left := folders[len(found) :]:
        done = subprocess.run([*command, *left], env=env, capture_output=True, text=True)
        found.update(json.loads(line) for line in done.stdout.splitlines() if line.startswith('["'))
        if done.returncode:
            found[folders[len(found)].name] = f"crash: {done.returncode}, {done.stderr[-2000:]}"
    return found
