"""Tells cheaply which compile steps probably have one architecture, so that one compiles and the others relink.

It only orders work: the stage decides for itself whether it can relink, so a wrong guess costs only time.
"""

import os
from collections.abc import Iterable

from modelkiln_runtime.files import file_sha256
from pipeline.digests import files_of
from stages.protocol.compile import Network
from stages.protocol.params import File


def likely_architecture(stage: str, networks: Iterable[Network], signature: File | None = None) -> str:
    """Equal for equal signatures and equally many bytes of weights."""
    likeness = [stage, signature and file_sha256(signature.location)]
    for network in networks:
        weights = max((os.path.getsize(file) for _, file in files_of("", network.onnx.location)), default=0)
        likeness += [str(weights), file_sha256(network.signature.location)]
    return repr(likeness)
