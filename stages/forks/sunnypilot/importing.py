"""Reads sunnypilot's catalog for `add --catalog`. A bundle's `ref` is the commit that has its ONNX files."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from stages.forks.imported import ImportedModel, entries
from stages.forks.sunnypilot.catalog import FIRST_SPTG_SELECTOR

_KEYS_OF_BUILD = ("models", "build_time", "runner")  # `publish` takes these from what was built


@dataclass
class _ListedBundle:
    short_name: str
    display_name: str | None = None
    generation: Any = None  # the fork writes the number as text
    is_big: bool = False
    overrides: dict[str, str] = field(default_factory=dict)


def read(content: Any) -> list[ImportedModel]:
    models = [_model(bundle, others) for bundle, others in entries(content, "bundles", _ListedBundle)]
    for (name, _), count in Counter((model.id, model.ref) for model in models).items():
        if count > 1:  # short names alone are not distinct
            raise ValueError(f"it lists {name!r:.70} twice, with one `ref`")
    return models


def _model(bundle: _ListedBundle, others: dict[str, Any]) -> ImportedModel:
    selector, ref = others.get("minimum_selector_version", 0), others.get("ref")
    for key, number in (("generation", bundle.generation), ("minimum_selector_version", selector)):
        if not str(number).isdecimal():
            raise ValueError(f"the `{key}` of {bundle.short_name!r:.70} must be a whole number, but is {number!r:.40}")
    for key, kind, rule in (("ref", str, "text"), ("index", int, "a whole number")):
        if key in others and type(others[key]) is not kind:
            raise ValueError(f"the `{key}` of {bundle.short_name!r:.70} must be {rule}, but is {others[key]!r:.40}")
    listing = {
        "name": bundle.display_name or None,
        "generation": int(bundle.generation),
        "overrides": bundle.overrides,
        "extra": {key: value for key, value in others.items() if key not in _KEYS_OF_BUILD},
    }
    options = {"container": "sptg" if int(selector) >= FIRST_SPTG_SELECTOR else None}
    return ImportedModel(bundle.short_name, {"catalog": listing}, options, bundle.is_big, ref=ref, id_key="short_name")
