"""Holds the reference against onnxruntime reading the file by itself.

The reference and the build read a file with the same code of ours, so they would agree on a fault in that.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run.samples import Array
from stages.onnx_io import onnx_graph
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.reference.expected import HALF, Arrays, Expected
from stages.reference.network import Reference, session_options

_SIGMOID_ERROR = 1e-6  # onnxruntime's own Sigmoid is this coarse, however small its result
_ADVICE = "so nothing could validate this model. The fault is modelkiln's: please report it, with the file"


def outputs(reference: Reference, inputs: Mapping[str, Array]) -> Arrays | None:
    """Returns None if onnxruntime cannot run the file as it stands, or is known to run it wrongly."""
    if reference.avoids_faults:
        return None
    try:
        path = str(reference.folder / MODEL_NAME)
        session = onnxruntime.InferenceSession(path, session_options(), providers=["CPUExecutionProvider"])
        results = session.run(None, reference.as_declared(inputs))
    except Exception:  # onnxruntime's errors share no base class
        return None
    return {value.name: result for value, result in zip(session.get_outputs(), results, strict=True)}


def check(reference: Reference, sample: Expected, theirs: Arrays | None) -> None:
    """onnxruntime rounds a float16 file in ways of its own, so it is held to float16's tolerance.

    Where it gave no answer, or one that may have overflowed, the weights are held against onnx's own reading instead.
    """
    if theirs is None or sample.overflows:
        return _check_weights(reference.folder)
    for name, ours in sample.outputs.items():
        wrong = ~(np.abs(theirs[name].astype(np.float64) - ours) <= sample.allowed[HALF][name] + _SIGMOID_ERROR)
        if len(places := np.flatnonzero(wrong)):
            at = places[0]
            raise KilnError(
                f"with {sample.label}, {name}[{at}] is {ours.flat[at]:.6g} as modelkiln reads the file, "
                f"and {theirs[name].flat[at]:.6g} when onnxruntime reads it by itself, {_ADVICE}"
            )
    return None


def _check_weights(folder: Path) -> None:
    whole = onnx.load_model(folder / MODEL_NAME, "protobuf", load_external_data=False)
    for ours, theirs in zip(onnx_graph.read(folder).graph.initializer, whole.graph.initializer, strict=True):
        place = {entry.key: entry.value for entry in ours.external_data}
        if place and not theirs.external_data:
            with (folder / place["location"]).open("rb") as file:
                file.seek(int(place["offset"]))
                is_same = file.read(int(place["length"])) == theirs.raw_data
        else:
            is_same = ours == theirs
        if not is_same:
            raise KilnError(f"modelkiln reads the weight {theirs.name} otherwise than onnx does, {_ADVICE}")
