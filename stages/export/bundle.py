"""bundle:<model>:<format>: writes a format's files from units that are compiled already."""

import hashlib
import shutil
from collections import defaultdict
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad.device import Buffer

from modelkiln_runtime.format import containers, memory
from modelkiln_runtime.run.unit import Unit
from stages import capabilities
from stages.compile.compiler import dump
from stages.export.format import CustomExport, ExportContext, Jit, Padding, Pickle, PickleExport, Selftest, export_of
from stages.protocol.export import BundleExport
from stages.protocol.messages import Context
from stages.toolchain.device import open_toolchain

_LEAST_SHARED_BYTES = 1024


def run(params: BundleExport, context: Context) -> None:
    export, folder = export_of(params), params.bundle.path
    subject = params.subject.read()
    open_toolchain(context, params.capabilities.read())
    folder.mkdir()
    if isinstance(export, CustomExport):
        export.write(
            ExportContext(**vars(context), sources=params.sources, units=params.units, validations={}), subject, folder
        )
    elif isinstance(export, PickleExport):
        for name, described in export.files(subject).items():
            _write(params, context, described, folder / name)


def _write(params: BundleExport, context: Context, described: Pickle, path: Path) -> None:
    content, weights = described.content, _SharedWeights()
    bare = params.units[content.unit] if isinstance(content, Jit) and not described.retargetable else None
    if bare and bare.capture.read().container == described.container:
        shutil.copyfile(bare.artifact.path, path)
        return

    def unit(jit: Jit) -> Unit:
        capture = params.units[jit.unit].capture.read()
        with params.units[jit.unit].artifact.path.open("rb") as file:
            loaded = containers.load(file, capture.container, buffer=weights.for_one_jit())
        if described.retargetable:
            capabilities.make_retargetable(loaded)
        return Unit(loaded, capture.signature, context.tools)

    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: filled(item) for key, item in value.items()}
        if isinstance(value, Padding):
            return value.under(context.tools.tinygrad)
        if isinstance(value, Selftest):
            return params.units[value.unit].capture.read().digest
        return unit(value).jit if isinstance(value, Jit) else value

    if described.container == containers.SPTG:
        units = {key: unit(value) for key, value in described.entries().items() if isinstance(value, Jit)}
        extras = {key: filled(value) for key, value in described.entries().items() if key not in units}
        with path.open("wb") as file:
            capabilities.write_sptg(units, extras, file, context.tools.cross)
    else:
        dump(filled(content), path, described.container, params.capabilities.read().without(context.without))


class _SharedWeights:
    """Makes JITs share equal buffers as they load, so that a file with a fused model for each camera holds the weights
    once.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[bytes, str], list[Buffer]] = defaultdict(list)

    def for_one_jit(self) -> Callable[..., Buffer]:
        """Returns a stand-in for `Buffer`.

        It never merges two buffers of one JIT, nor the zeros that results start as.
        """
        earlier = {key: buffers[:] for key, buffers in self._known.items()}

        def buffer(*arguments: Any) -> Buffer:
            content = np.frombuffer((stored := memory.content_among(arguments)) or b"", np.uint8)
            if content.nbytes < _LEAST_SHARED_BYTES or not content.any():
                return Buffer(*arguments)
            key = (
                hashlib.sha256(content.data).digest(),
                repr(list(takewhile(lambda each: each is not stored, arguments))),
            )
            if earlier.get(key):
                return earlier[key].pop()
            self._known[key].append(made := Buffer(*arguments))
            return made

        return buffer
