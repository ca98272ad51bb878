"""Tells which compile steps have one architecture, so that one compiles and the others relink.

It only orders work: the stage decides for itself whether it can relink, so a wrong guess costs only time.
"""

from collections.abc import Iterable

from modelkiln_runtime.files import file_sha256
from modelkiln_runtime.format import records
from stages.protocol.compile import ARCHITECTURE, Architecture, Network
from stages.protocol.params import File


def likely_architecture(stage: str, networks: Iterable[Network], signature: File | None = None) -> str:
    """Equal for equal signatures and architectures."""
    likeness = [stage, signature and file_sha256(signature.location)]
    for network in networks:
        digest = records.read(Architecture, network.parts.path / ARCHITECTURE).digest
        likeness += [digest, file_sha256(network.signature.location)]
    return repr(likeness)
