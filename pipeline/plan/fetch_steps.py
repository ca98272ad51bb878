"""The step that brings one component in, from wherever the registry says."""

from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.digests import ABSENT, FOLDER, Digests
from pipeline.plan.source_files import with_source_files
from pipeline.plan.step import Step
from pipeline.registry import sources
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.protocol.fetch import FetchLocal, FetchRemote, Synthesize
from stages.protocol.params import File


def fetch_step(name: str, source: sources.Source, folder: File) -> Step:
    match source:
        case sources.Synthetic(family, component, seed, size):
            return Step(name, Synthesize(folder, family, component, seed, size))
        case sources.Local(path, label, sha256, external):
            return LocalFetchStep(name, FetchLocal(folder, label, sha256, (File(path),), external_sha256=external))
        case sources.Remote(urls, sha256, size, external):
            return _DownloadStep(name, FetchRemote(folder, urls, sha256, size, external))
        case sources.MissingSource(problem):
            return Step(name, FetchLocal(folder, "", None, ()), refusal=problem)


@dataclass
class LocalFetchStep(Step):
    """It reads the user's own files. Only the model's file tells which external data belongs to it."""

    params: FetchLocal

    def with_found_inputs(self, digests: Digests) -> Step:
        return Step(self.name, with_source_files(self.params, digests))

    def foreseen_outputs(self, inputs: Mapping[str, str]) -> dict[str, str] | None:
        """A fetch only copies, so where the model is one file, its outputs are known beforehand."""
        first, *others = inputs.values()
        return None if others or first == ABSENT else _holding(first)


@dataclass
class _DownloadStep(Step):
    params: FetchRemote

    def foreseen_outputs(self, inputs: Mapping[str, str]) -> dict[str, str] | None:
        return None if self.params.external else _holding(self.params.sha256)


def _holding(sha256: str) -> dict[str, str]:
    return {"onnx": FOLDER, f"onnx/{MODEL_NAME}": sha256}
