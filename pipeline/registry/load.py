"""Loads a registry: fills in its defaults, and checks the rules that involve several keys."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from modelkiln_runtime.errors import InputError, KilnError
from modelkiln_runtime.format.camera import MODEL_SIZES, nv12_layout
from modelkiln_runtime.format.interface import Bounds
from modelkiln_runtime.format.parts import DEFAULT_PART_MIB
from pipeline.registry import exports, schema, sources, staged, targets
from pipeline.registry.checking import convert
from pipeline.registry.defaults import Keys, given, with_defaults
from pipeline.registry.document import Document, Where
from pipeline.text import suggest
from stages.export.format import CustomExport, Export
from stages.protocol.release import SplitRule

NAME = "models.yaml"
MAX_CAMERAS = 32
_MIB = 1 << 20

Size = tuple[int, int]


@dataclass(frozen=True)
class RegistryModel:
    name: str
    entry: schema.ModelEntry
    sources: dict[str, sources.Source]  # by component
    cameras: tuple[Size, ...]
    model_size: Size
    split: SplitRule
    output_slices: dict[str, dict[str, Bounds]]  # by component
    exports: dict[str, Export]  # by format
    export_splits: dict[str, SplitRule]
    footage: str | None
    targets: tuple[str, ...]  # none means all
    own: Keys  # those of its keys that it does not have from `defaults`

    def insists_on(self, key: str, names: Iterable[str]) -> list[str]:
        """Those of the names under a key that the model gives itself. The others are defaults, and need not fit it."""
        return [name for name in names if name in given(self.own.get(key))]


@dataclass(frozen=True)
class Registry:
    root: Path
    settings: schema.Root
    targets: dict[str, schema.TargetEntry]  # each entry includes what it inherits
    models: dict[str, RegistryModel]  # in a project, only those of its target
    all_models: dict[str, RegistryModel]
    default_exports: dict[str, Export]  # by format
    egpu_models: Callable[[], dict[str, RegistryModel]]  # gives all models, from the big files where a folder has any

    def target_names(self, value: str | None = None) -> list[str]:
        """Checks the value of the variable `target`, and returns its names. None means the registry's own."""
        names = names_in(self.settings.target) if value is None else [name.strip() for name in value.split(",")]
        for name in names:
            if name not in self.targets:
                raise KilnError(f"there is no target {name!r}: {suggest(name, self.targets)}")
        return list(dict.fromkeys(names))

    def target_name(self, value: str | None) -> str:
        """As `target_names`, for a command that works on one target."""
        first, *others = self.target_names(value)
        if others:
            raise KilnError(f"this command works on one target: add target={' or target='.join((first, *others))}")
        return first

    def for_target(self, name: str) -> Self:
        """Keeps only the models that are for this target.

        A target that neither `target` nor a model lists is one to try things on. It has the models of the target that
        it extends, or else all of them.
        """
        found = self.egpu_models() if targets.is_for_egpu(self.targets[name]) else self.all_models
        listed = {*self.target_names(), *(each for model in self.all_models.values() for each in model.targets)}
        while name not in listed:
            entry = self.settings.targets.get(name)
            if not entry or not entry.extends or entry.extends == name:
                return replace(self, models=found)
            name = entry.extends
        models = {key: model for key, model in found.items() if name in model.targets or not model.targets}
        return replace(self, models=models)


def load(folder: Path) -> Registry:
    if not (folder / NAME).is_file():
        raise KilnError(f"there is no {NAME} in {folder}: go to the folder that has one, or run `modelkiln init`")
    return resolve(Document(folder / NAME))


def resolve(document: Document) -> Registry:
    data = document.data
    if isinstance(data, dict):
        if str(data.get("version")).isdecimal() and str(data["version"]).lstrip("0") != str(schema.FORMAT_VERSION):
            raise document.error(["version"], f"this modelkiln reads version {schema.FORMAT_VERSION}: update it")
        # Such keys only hold YAML anchors.
        data = {key: value for key, value in data.items() if not key.startswith("x-")}
        for keys in (*document.at("models").values(), document.at("staged", "each"), document.at("defaults")):
            document.type_extra(keys)
    settings = convert(document, (), data, schema.Root)
    _check_case(document, "targets", targets.BUILT_IN | settings.targets)
    resolved = targets.resolve(document, settings.targets)
    _target_names(document, ["target"], settings.target, settings)
    default_exports, models = _default_exports(document, settings), _models(document, settings, for_egpu=False)
    egpu_models = partial(_models, document, settings, for_egpu=True)
    return Registry(document.path.parent, settings, resolved, models, models, default_exports, egpu_models)


def _models(document: Document, settings: schema.Root, for_egpu: bool) -> dict[str, RegistryModel]:
    found = staged.resolve(document, settings, for_egpu)
    _check_case(document, "models", found | settings.models)
    cameras, defaults = _cameras(document, ["cameras"], settings.cameras), given(document.at("defaults"))
    models = {}
    for name in settings.models | found:
        own, components = found.get(name) or (given(document.at("models", name)), {})
        if not components:
            onnx = settings.models[name].onnx
            components = sources.resolve(document, ("models", name, "onnx"), onnx, settings.openpilot_url, for_egpu)
        if defaults or name in found:
            keys = with_defaults(own, defaults, settings, components) if defaults else own
            entry = convert(document, ("models", name), keys, schema.ModelEntry)
        else:
            entry = settings.models[name]
        models[name] = _model(document, name, entry, components, cameras, settings, own)
    return models


def checked_keys(keys: Keys, what: str) -> None:
    """Checks a model's keys that come from elsewhere than the registry. `what` says from where."""
    try:
        convert(Document(Path(NAME), b""), (), keys, schema.ModelEntry)
    except KilnError as error:
        raise KilnError(f"{what}: {str(error).removeprefix(f'{NAME}:1: ')}") from None


def _default_exports(document: Document, settings: schema.Root) -> dict[str, Export]:
    if settings.defaults.onnx:
        raise document.error(("defaults", "onnx"), "each model has its own: remove this")
    wanted = exports.resolve(document, ("defaults", "exports"), settings.defaults.exports)
    return {form: each.export for form, each in wanted.items()}


def names_in(names: str | tuple[str, ...]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _target_names(document: Document, where: Where, names: schema.Names, settings: schema.Root) -> tuple[str, ...]:
    known = targets.BUILT_IN | settings.targets
    for index, name in enumerate(names_in(names)):
        if name not in known:
            raise document.error((*where, index), f"there is no target {name}: {suggest(name, known)}")
    return tuple(names_in(names))


def _check_case(document: Document, section: str, names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (first := seen.setdefault(name.lower(), name)) != name:
            raise document.error((section, name), f"it differs from {first} only in case, so they could share a folder")


def _model(
    document: Document,
    name: str,
    entry: schema.ModelEntry,
    components: dict[str, sources.Source],
    cameras: tuple[Size, ...],
    settings: schema.Root,
    own: Keys,
) -> RegistryModel:
    def at(key: str) -> Where:
        return ("defaults", key) if key not in own and key in given(document.at("defaults")) else ("models", name, key)

    split = settings.split
    if entry.cameras is not None:
        cameras = _cameras(document, at("cameras"), entry.cameras)
    model_size = MODEL_SIZES["driver" if "dmonitoring" in components else "road"]
    if entry.model_size:
        model_size = _size(document, at("model_size"), entry.model_size)
    if entry.fused and components.keys() & {"network", "dmonitoring"}:
        raise document.error(at("fused"), "only a driving model has a history to fuse")
    rule = _split_rule(document, at("split"), entry.split, split)
    _check_tolerance(document, at("tolerance"), entry)
    slices = _slices(document, at("output_slices"), entry, components)
    wanted = exports.resolve(document, at("exports"), entry.exports)
    formats = {form: each.export for form, each in wanted.items()}
    rules = {
        form: _chunk_rule(each, list(components))
        or _split_rule(document, (*each.where, "split"), *_layers(document, each, entry.split, split))
        for form, each in wanted.items()
    }
    cameras = () if "network" in components else cameras
    if entry.footage and not cameras:
        raise document.error(at("footage"), "only a model with `cameras` has a warp to take it, and no `network`")
    footage = (entry.footage or settings.footage) if cameras else None
    if entry.exports_only:
        _check_exports_only(document, at("exports_only"), entry, formats, list(components), bool(footage))
    only_for = _target_names(document, at("targets"), entry.targets or (), settings)
    return RegistryModel(
        name, entry, components, cameras, model_size, rule, slices, formats, rules, footage, only_for, own
    )


def _check_exports_only(
    document: Document,
    where: Where,
    entry: schema.ModelEntry,
    formats: Mapping[str, Export],
    components: list[str],
    has_footage: bool,
) -> None:
    """Refuses it where a check that the model asks for would be made on nothing."""
    if not formats:
        raise document.error(where, "the model has no `exports`, so nothing would be built")
    for name, export in ((name, each.variant(components)) for name, each in formats.items()):
        if not isinstance(export, CustomExport):
            continue
        if has_footage:
            raise document.error(where, f"footage cannot be driven through the export {name}: leave one of them out")
        if entry.limits != schema.Limits() and not (export.units(components, []) or export.own_units(components, [])):
            raise document.error(where, f"the export {name} has no unit to hold to `limits`: leave one of them out")


def _size(document: Document, where: Where, text: str) -> Size:
    width, height = map(int, re.findall("[0-9]+", text))
    try:
        nv12_layout(width, height)
    except InputError as error:
        raise document.error(where, str(error)) from None
    return width, height


def _cameras(document: Document, where: Where, texts: str | tuple[str, ...]) -> tuple[Size, ...]:
    texts = (texts,) if isinstance(texts, str) else texts
    if len(texts) > MAX_CAMERAS:
        raise document.error(where, f"there are more than {MAX_CAMERAS}")
    return tuple(dict.fromkeys(_size(document, (*where, index), text) for index, text in enumerate(texts)))


def _chunk_rule(wanted: exports.WantedExport, components: list[str]) -> SplitRule | None:
    """Returns the rule for the chunks that the fork's loader needs, unless the export has a `split` of its own."""
    patterns = wanted.export.variant(components).chunked() if wanted.split == schema.Split() else None
    return None if patterns is None else SplitRule("chunks", 0, DEFAULT_PART_MIB["chunks"] * _MIB, patterns)


def _layers(document: Document, wanted: exports.WantedExport, *outer: schema.Split) -> list[schema.Split]:
    """Returns an export's `split` settings, innermost first.

    If its fork knows only one scheme, it inherits only the limit from the model.
    """
    if not (scheme := wanted.export.scheme()):
        return [wanted.split, *outer]
    if wanted.split.scheme not in (None, scheme):
        raise document.error((*wanted.where, "split", "scheme"), f"the fork downloads only {scheme}: remove this")
    return [wanted.split, *(schema.Split(limit_mib=layer.limit_mib, scheme=scheme) for layer in outer)]


def _split_rule(document: Document, where: Where, *layers: schema.Split) -> SplitRule:
    """Merges the `split` settings into a rule. Each key comes from the first layer that has it."""

    def setting(key: str) -> Any:
        return next(filter(None, (getattr(layer, key) for layer in layers)), None)

    scheme, limit = setting("scheme") or "parts", setting("limit_mib") or 100
    part = setting("part_mib") or max(1, min(DEFAULT_PART_MIB[scheme], int(limit)))
    if part > limit:
        raise document.error(where, f"parts of {part} MiB would themselves be over the limit of {limit:g} MiB")
    return SplitRule(scheme, int(limit * _MIB), part * _MIB)


def _check_tolerance(document: Document, where: Where, entry: schema.ModelEntry) -> None:
    own_keys = schema.Tolerance.__struct_fields__
    for name, value in entry.tolerance.items():
        if name in own_keys and isinstance(value, schema.Tolerance):
            raise document.error((*where, name), "must be a number of 0 or more, but is a mapping")
        if name not in own_keys and isinstance(value, float):
            by_slice = f"a slice takes a mapping, as in {name}: {{atol: {value:g}}}"
            raise document.error((*where, name), f"unknown key: {suggest(name, own_keys)} ({by_slice})")


def _slices(
    document: Document, where: Where, entry: schema.ModelEntry, components: dict[str, sources.Source]
) -> dict[str, dict[str, Bounds]]:
    """Returns the output slices by component. A model of one file may give them without naming its component."""
    by_component = {name: table for name, table in entry.output_slices.items() if isinstance(table, dict)}
    direct = {name: bounds for name, bounds in entry.output_slices.items() if isinstance(bounds, tuple)}
    if any(isinstance(source, sources.MissingSource) for source in components.values()):
        return {}
    if direct and (by_component or len(components) > 1):
        raise document.error(where, f"give them by component, as in {{{next(iter(components))}: {{plan: [0, 990]}}}}")
    for name in by_component:
        if name not in components:
            raise document.error((*where, name), f"the model has no such component: {suggest(name, components)}")
    return by_component or {next(iter(components)): direct}
