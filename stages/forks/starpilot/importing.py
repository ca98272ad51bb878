"""Reads StarPilot's catalog, v25 or v26, for `add --catalog`. It does not say where its ONNX files are."""

from dataclasses import dataclass
from typing import Any

from stages.forks.imported import ImportedModel, entries
from stages.forks.starpilot.catalog import KEYS_OF_FILE
from stages.forks.starpilot.rules import V25, V26


@dataclass
class _ListedModel:
    id: str
    version: str | None = None
    name: str | None = None
    series: str | None = None
    released: str | None = None
    community_favorite: bool | None = None
    uses_external_gpu: bool = False
    accelerator_artifacts: dict[str, Any] | None = None


def read(content: Any) -> list[ImportedModel]:
    listed = list(entries(content, "models", _ListedModel))
    if (generation := content.get("generation") or V25.name) not in (V25.name, V26.name):
        raise ValueError(f"its generation is {generation!r:.40}, and modelkiln knows {V25.name} and {V26.name}")
    models: dict[str, ImportedModel] = {}
    for (entry, others), given in zip(listed, content["models"], strict=True):
        if entry.id in models:
            raise ValueError(f"it lists the id {entry.id!r:.70} twice")
        # No other key of the registry can say that an entry has such a key with nothing in it.
        others |= {key: given[key] for key in ("series", "released", "uses_external_gpu") if not given.get(key, True)}
        listing = {
            "name": entry.name or None,
            "series": entry.series or None,
            "released": entry.released or None,
            "community_favorite": entry.community_favorite,
            "extra": {key: value for key, value in others.items() if not key.startswith(KEYS_OF_FILE)},
        }
        keys = {"behavior_version": entry.version, "catalog": listing}
        options = {"catalog": V26.name if generation == V26.name else None}
        has_egpu_build = bool(entry.accelerator_artifacts)
        models[entry.id] = ImportedModel(entry.id, keys, options, entry.uses_external_gpu, has_egpu_build)
    return list(models.values())
