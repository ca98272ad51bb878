"""Builds many small graphs for one target, and lists those that are not right. It fails if one is not even refused.

    python -m tests.sweep operators --target qcom --tinygrad FOLDER --float16 --every 5

The graphs are onnx's `operators`, the tests' own `graphs`, or a folder that tests/support/torch_exports.py wrote.
"""

import argparse
import pickle
import re
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run.host import write_clang_shim
from stages.reference.network import Reference
from tests.support import trees
from tests.support.exported_graphs import GRAPHS, case_of
from tests.support.graph_verdicts import verdicts, write_case
from tests.support.operator_cases import operator_cases
from tests.support.restated_graphs import FOR_TEXTURES, LACKING


def cases_of(source, every):
    if source == "operators":
        return operator_cases(every)
    if source == "graphs":
        return {name: case_of(*each) for name, each in list((GRAPHS | LACKING | FOR_TEXTURES).items())[::every]}
    return {
        each.name: (onnx.load(each / "model.onnx"), *pickle.loads((each / "case.pkl").read_bytes()))
        for each in sorted(Path(source).iterdir())[::every]
    }


def in_float16(folder, model, inputs, _):
    """Writes the case with float16 for float32, and gives its folder if that leaves a valid graph."""
    graph = model.graph
    if not any(value.type.tensor_type.elem_type == TensorProto.FLOAT for value in graph.input):
        return None
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    settings = [each for node in graph.node for each in node.attribute]
    scales = {name for node in graph.node if node.op_type == "Resize" for name in node.input[1:]}
    literals = [each.t for node in graph.node if scales.isdisjoint(node.output) for each in node.attribute]
    for tensor in (*graph.initializer, *literals):
        if tensor.data_type == TensorProto.FLOAT and tensor.name not in scales:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
    for each in settings:
        if each.name == "to" and each.i == TensorProto.FLOAT:
            each.i = TensorProto.FLOAT16
    with suppress(KilnError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        onnx.checker.check_model(model, full_check=True)
        inputs = narrowed(inputs)  # the reference rounds them anyway, and a unit may keep all their digits
        outputs = Reference(write_case(folder / "trial", model, inputs, {}))(inputs)
        return write_case(folder, model, inputs, narrowed(outputs))
    return None


@np.errstate(over="ignore")
def narrowed(arrays):
    return {name: each.astype(np.float16) if each.dtype == np.float32 else each for name, each in arrays.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--target", default="cpu", choices=("cpu", "qcom", "amd-egpu"))
    parser.add_argument("--tinygrad", type=Path, help="the folder that holds the package; by default the installed one")
    parser.add_argument("--optimize", action=argparse.BooleanOptionalAction)
    parser.add_argument("--float16", action="store_true")
    parser.add_argument("--every", type=int, default=1, help="take only one case in so many, and one of each operator")
    parser.add_argument("--only", default="", help="a pattern that the cases' names must hold")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write, cases = in_float16 if given.float16 else write_case, cases_of(given.source, given.every)
        folders = [write(Path(scratch, name), *case) for name, case in cases.items() if re.search(given.only, name)]
        env = {"DEV": "CPU", "CC": write_clang_shim(Path(scratch)), "CACHEDB": f"{scratch}/cache.db", "PARALLEL": "0"}
        tinygrad = given.tinygrad or trees.released(trees.RELEASES[-1])
        found = verdicts(list(filter(None, folders)), env, tinygrad, given.optimize, given.target)
    for name, verdict in found.items():
        if verdict != "right":
            print(name, " ".join(verdict.split()))
    print(dict(Counter(verdict.partition(":")[0] for verdict in found.values())))
    return not all(verdict.startswith(("right", "refused")) for verdict in found.values())


if __name__ == "__main__":
    sys.exit(main())
