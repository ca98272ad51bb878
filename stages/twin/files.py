"""The files in a twin's folder."""

from dataclasses import dataclass
from pathlib import Path

from modelkiln_runtime.format.signature import Signature
from stages.protocol.compile import NetworkFiles
from stages.protocol.params import File, Record
from stages.protocol.twin import TwinVerdict


@dataclass(frozen=True)
class TwinFiles:
    folder: Path

    @property
    def verdict(self) -> Record[TwinVerdict]:
        """Unless it says that the twin is needed and was made, it is the only file."""
        return Record(self.folder / "verdict.json", TwinVerdict)

    def network(self, component: str) -> NetworkFiles:
        own = self.folder / component
        return NetworkFiles(File(own / "onnx"), File(own / "parts"), Record(own / "signature.json", Signature))

    def expected(self, like: str) -> File:
        return File(self.folder / f"{like}.npz")
