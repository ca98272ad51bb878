"""The step that brings one component in, from wherever the registry says."""

from collections.abc import Mapping
from functools import partial

from pipeline.digests import ABSENT, FOLDER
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
        case sources.Local(path, label, sha256):
            local = FetchLocal(folder, label, sha256, (File(path),))
            return Step(name, local, find_inputs=partial(with_source_files, local), foresee=_copied)
        case sources.Remote(urls, sha256, size, external):
            remote = FetchRemote(folder, urls, sha256, size, external)
            return Step(name, remote, foresee=None if external else lambda _: _holding(sha256))
        case sources.Missing(problem):
            return Step(name, FetchLocal(folder, "", None, ()), refusal=problem)


def _copied(inputs: Mapping[str, str]) -> dict[str, str] | None:
    """A fetch only copies, so where the model is one file, its outputs are known beforehand."""
    first, *others = inputs.values()
    return None if others or first == ABSENT else _holding(first)


def _holding(sha256: str) -> dict[str, str]:
    return {"onnx": FOLDER, f"onnx/{MODEL_NAME}": sha256}
