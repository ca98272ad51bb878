"""Turns the models of a fork's catalog into entries of the registry."""

import importlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.devices import Dev
from pipeline.registry import formats, schema, sources, staging
from pipeline.registry.checking import require
from pipeline.registry.defaults import Keys
from pipeline.registry.load import Registry, checked_keys, names_in
from pipeline.registry.targets import env_of
from stages import forks
from stages.forks.imported import ImportedModel

FORMATS = sorted(file.parent.name for file in Path(forks.__file__).parent.glob("*/importing.py"))


def read_catalog(content: bytes, form: str, label: str) -> list[ImportedModel]:
    """Checks all of the catalog, so that a malformed one is refused before anything is downloaded."""

    def refuse(word: str) -> NoReturn:
        raise ValueError(f"{word} is no number of JSON's")

    try:
        read = importlib.import_module(f"{forks.__name__}.{form}.importing").read
        models: list[ImportedModel] = read(json.loads(content, parse_constant=refuse))
        for model in models:
            checked_keys(model.keys, f"the entry {model.id!r:.70}")
            if not model.id_key:
                require(model.id, schema.Name, "an id")
    except json.JSONDecodeError as error:
        raise KilnError(f"{label}:{error.lineno}: this is not valid JSON ({error.msg})") from None
    except (ValueError, RecursionError, KilnError) as error:
        raise KilnError(f"{label} is no catalog of {form}'s: {error}") from None
    return models


class Importer:
    """Decides what each model of a catalog is called, which targets it is for, and what its entry must say."""

    def __init__(self, registry: Registry, form: str, listed: Sequence[ImportedModel]) -> None:
        self._registry, self._form, self._listed, settings = registry, form, listed, registry.settings
        self._taken = {name.lower() for name in settings.models}
        self._staged: dict[str, staging.Files] = {}
        if staged := settings.staged:
            folder = staged if isinstance(staged, str) else staged.folder
            self._staged = staging.in_root(sources.resolve_path(registry.root, folder))

    def _targets_of(self, model: ImportedModel) -> list[str]:
        on_comma = [] if model.is_big else self._targets(on_egpu=False)
        return on_comma + (self._targets(on_egpu=True) if model.is_big or model.also_on_egpu else [])

    def _targets(self, on_egpu: bool) -> list[str]:
        """Returns the registry's targets for this hardware, or else the first that it defines, or a built-in one."""
        registry = self._registry

        def fitting(names: Sequence[str]) -> list[str]:
            return [name for name in names if Dev.parse(env_of(registry.targets[name])["DEV"]).is_external == on_egpu]

        fallback = "amd-egpu" if on_egpu else "qcom"
        return fitting(registry.target_names()) or fitting([*registry.settings.targets])[:1] or [fallback]

    def is_present(self, model: ImportedModel) -> bool:
        """Whether the registry has an entry for it. Models with one id are told apart by their refs and targets."""
        if not model.id_key:
            return model.id.lower() in self._taken
        others_refs = [each.ref for each in self._listed if each.id == model.id and each.ref != model.ref]
        for known in map(self._registry.all_models.__getitem__, self._registry.settings.models):
            extra = known.entry.catalog.extra
            if extra.get(model.id_key, known.name) == model.id and extra.get("ref") not in others_refs:
                shares_target = not known.targets or {*known.targets} & {*self._targets_of(model)}
                if shares_target or model.keys["catalog"]["extra"].items() <= extra.items():
                    return True
        return False

    def new_name(self, model: ImportedModel, staged_as: str | None) -> str:
        """Keeps the catalog's id where it can. A model that is staged takes the name that it has there."""
        if not model.id_key:
            return model.id
        others = {name.lower() for name in self._staged if name != staged_as}
        plain = staged_as or self._plain(model)
        names = (plain, *[f"{plain}-big"] * model.is_big, *(f"{plain}-{number}" for number in range(2, 10_000)))
        name = next(name for name in names if name.lower() not in self._taken | others)
        self._taken.add(name.lower())
        return name

    def staged_name(self, model: ImportedModel) -> str:
        """Returns the name to stage the model under: its id, or its ref if the id would not tell it from another."""
        is_shared = sum(each.id.lower() == model.id.lower() for each in self._listed) > 1
        return model.ref if is_shared and model.ref else self._plain(model)

    def _plain(self, model: ImportedModel) -> str:
        return re.sub(r"[^A-Za-z0-9._+-]+", "-", model.id).strip("._+-")[:56] or "model" if model.id_key else model.id

    def staged_files(self, model: ImportedModel) -> tuple[str | None, dict[str, Path]]:
        """Returns the name under which the model is staged, and its files. These are empty if it is not staged."""
        name = next((name for name in self._staged if name.lower() == self.staged_name(model).lower()), None)
        files = {key: each for key, each in self._staged.get(name or "/", {}).items() if key != "dmonitoring"}
        # Files that are staged under a big model's own id need no prefix, unless a small model may have that id too.
        files = staging.of_size(files, model.is_big) or (files if model.is_big and not model.id_key else {})
        staged = self._registry.settings.staged
        prefer = staged.prefer if isinstance(staged, schema.Staged) else "supercombo"
        return name, staging.choose(files, prefer, insists=False) if files else {}

    def is_staged_as(self, name: str, files: dict[str, Path]) -> bool:
        """Whether the staging root already gives the model `name` just these files, so that it needs no `onnx`."""
        known = self._registry.all_models.get(name)
        paths = {getattr(source, "path", None) for source in known.sources.values()} if known else set()
        return paths == set(files.values())

    def entry(self, model: ImportedModel, name: str, overrides: Keys) -> Keys:
        """Returns the entry but for its `onnx`. It leaves out what the registry's `defaults` say already."""
        keys = {"targets": self._targets_of(model), **model.keys}
        if name != model.id and model.id_key:
            keys["catalog"] = keys["catalog"] | {"extra": {model.id_key: model.id} | keys["catalog"]["extra"]}
        defaults = msgspec.to_builtins(self._registry.settings.defaults)
        defaults["targets"] = names_in(self._registry.settings.defaults.targets or ())
        keys = {**self._exports(model), **_beyond(keys, defaults)}
        listing = {"catalog": keys.get("catalog", {}) | overrides["catalog"]} if overrides.get("catalog") else {}
        return keys | overrides | listing

    def _exports(self, model: ImportedModel) -> Keys:
        kind, default = formats.class_of(self._form), self._registry.default_exports.get(self._form)
        options = {key: value for key, value in model.export_options.items() if value is not None}
        if default and all(getattr(default, key) == getattr(kind(**options), key) for key in model.export_options):
            return {}
        return {"exports": {self._form: options} if options else [self._form]}


def _beyond(keys: Keys, defaults: Keys, is_extra: bool = False) -> Keys:
    """Returns the keys that differ from the defaults."""
    found: dict[str, Any] = {}
    for key, value in keys.items():
        if isinstance(value, dict) and not is_extra:
            found |= {key: rest} if (rest := _beyond(value, defaults.get(key, {}), key == "extra")) else {}
        elif key not in defaults or (value is not None and json.dumps(value) != json.dumps(defaults[key])):
            found[key] = value
    return found
