"""Tells cheaply which compile steps probably have one architecture, so that one compiles and the others relink.

It only orders and places work: the stage decides for itself whether it can relink, so a wrong guess costs only time.
"""

import hashlib
import os
from collections.abc import Mapping

import msgspec

from pipeline.digests import FOLDER, files_of
from pipeline.state.receipts import Key


def likely_architecture(fields: Key, inputs: Mapping[str, str]) -> str | None:
    """Equal for equal signatures and equally many bytes of weights. None for a step that has nothing to relink."""
    models = [role for role in inputs if role.partition(":")[0] == "onnx" and fields.inputs[role] == FOLDER]
    if not models or not fields.stage.startswith("compile."):
        return None
    sizes = [max((os.path.getsize(file) for _, file in files_of(role, inputs[role])), default=0) for role in models]
    signatures = [digest for role, digest in fields.inputs.items() if role.partition(":")[0] == "signature"]
    likeness = (fields.stage, fields.toolchain, sizes, signatures)
    return hashlib.sha256(msgspec.json.encode(likeness, order="sorted")).hexdigest()
