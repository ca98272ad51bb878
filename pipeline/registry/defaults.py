"""Gives each model those of the registry's `defaults` that fit it."""

from collections.abc import Collection
from typing import Any

from pipeline.registry import formats, schema
from stages.export.format import ModelKind

Keys = dict[str, Any]  # a model's keys, as the document has them

_FOR_DRIVING = ("fused", "behavior_version", "frame_skip", "model_size")
_REPLACED_WHOLE = ("exports", "output_slices")  # a part of one of these means nothing beside a part of another


def given(keys: Keys | None) -> Keys:
    """Leaves out the keys that have no value."""
    return {key: value for key, value in (keys or {}).items() if value is not None}


def with_defaults(own: Keys, defaults: Keys, settings: schema.Root, components: Collection[str]) -> Keys:
    kind = _kind(components)
    fitting = {key: value for key, value in defaults.items() if kind == "driving" or key not in _FOR_DRIVING}
    fitting["exports"] = _fitting_exports(defaults.get("exports", []), kind)
    fitting["output_slices"] = {
        name: each
        for name, each in defaults.get("output_slices", {}).items()
        if (name in components if isinstance(each, dict) else len(components) == 1)
    }
    keys = fitting | {key: _merged(fitting.get(key), value, key) for key, value in own.items()}
    has_cameras = kind != "network" and keys.get("cameras", settings.cameras)
    for key, fits in (("footage", has_cameras), ("exports_only", keys["exports"])):
        if not fits and key not in own:
            keys.pop(key, None)
    return keys


def _kind(components: Collection[str]) -> ModelKind:
    return "network" if "network" in components else "dmonitoring" if "dmonitoring" in components else "driving"


def _fitting_exports(exports: Any, kind: ModelKind) -> list[Keys]:
    items = exports if isinstance(exports, list) else [exports]
    pairs = (pair for item in items for pair in ({item: None} if isinstance(item, str) else item).items())
    return [{name: options} for name, options in pairs if kind in formats.class_of(name).takes]


def _merged(default: Any, own: Any, key: str) -> Any:
    if key in _REPLACED_WHOLE or not isinstance(default, dict) or not isinstance(own, dict):
        return own
    if key == "extra":  # here an empty value is JSON's null
        return default | own
    return default | {name: _merged(default.get(name), value, name) for name, value in given(own).items()}
