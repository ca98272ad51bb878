"""Brings the cache within a project's limit after a build, and spares all that the project needs."""

import time
from collections.abc import Iterator

from pipeline import deltas
from pipeline.cache import eviction
from pipeline.cache.local import entry_name
from pipeline.cache_folder import default_folder
from pipeline.plan.paths import Paths
from pipeline.registry.load import Registry
from pipeline.state import receipts

_COMMAND_BEGAN = time.time()


def evict(registry: Registry) -> None:
    """What this command has used stays too, since no receipt names a probe's results or tinygrad's own database."""
    spared = eviction.Spared(lambda: _with_bases(set(_needed(registry))), _COMMAND_BEGAN)
    eviction.collect(default_folder(), registry.settings.cache.max_gib, spared=spared)


def _with_bases(names: set[str]) -> set[str]:
    """Another project or model may have packed one of these blobs against a file that only it ships."""
    new, cache = names, default_folder()
    while new := {f"blobs/{delta.base_digest}" for name in new if (delta := deltas.read(f"{cache}/{name}"))} - names:
        names = names | new
    return names


def _needed(registry: Registry) -> Iterator[str]:
    """Yields the paths in the cache that the last run of each step gave or used, whichever target it was for."""
    for target in registry.targets:
        for path in Paths(registry.root, target).receipts():
            if path.parent.name in registry.all_models and (receipt := receipts.read(str(path))) and receipt.key:
                yield from map(entry_name, (receipt.key.digest, receipt.key.of_kernel_list().digest))
                yield from (f"{kind}/{each}" for kind in ("blobs", "downloads") for each in receipt.outputs.values())
                yield from receipt.cache_files
