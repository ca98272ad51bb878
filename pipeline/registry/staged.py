"""Turns the registry's `staged` folder into models, as if each had an entry."""

import os
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from pipeline.registry import schema, sources, staging
from pipeline.registry.checking import require
from pipeline.registry.defaults import Keys, given
from pipeline.registry.document import Document

Found = tuple[Keys, dict[str, sources.Source]]


def resolve(document: Document, settings: schema.Root, for_egpu: bool) -> dict[str, Found]:
    """Returns the staged models.

    An entry of the same name overrides the keys in `each`, and if it has its own `onnx`, the staged files are not used.
    """
    if not (staged := schema.Staged(settings.staged) if isinstance(settings.staged, str) else settings.staged):
        return {}
    if staged.each.onnx:
        raise document.error(("staged", "each", "onnx"), "the staged files are the source")
    found = {}
    for name, (files, prefer) in _models(document, staged).items():
        keys = {} if prefer == "dmonitoring" else given(document.at("staged", "each"))
        keys |= given(document.at("models", name))
        if "onnx" not in keys:
            found[name] = (keys, _sources(document.path.parent, name, files, prefer, for_egpu))
    return found


def _models(document: Document, staged: schema.Staged) -> dict[str, tuple[staging.Files, str]]:
    """Returns each model's files and the kind of model to take from them, by the model's name."""
    root = sources.resolve_path(document.path.parent, staged.folder)
    models: dict[str, tuple[staging.Files, str]] = {}

    def add(name: str, files: staging.Files, prefer: str) -> None:
        if require(name, schema.Name, f"the name of a model in {staged.folder}") in models:
            raise KilnError(f"two models in {staged.folder} would be called {name}: rename one")
        models[name] = (files, prefer)

    try:
        for name, files in staging.in_root(root).items():
            name = name or os.path.basename(os.path.abspath(root))
            if driving := files.keys() - {"dmonitoring"}:
                add(name, files, staged.prefer)
            if "dmonitoring" in files:
                add(f"{name}_dmonitoring" if driving else name, files, "dmonitoring")
    except OSError as error:
        raise document.error(["staged"], f"cannot read the folder {error.filename}: {error.strerror}") from None
    except KilnError as error:
        raise document.error(["staged"], str(error)) from None
    return models


def _sources(root: Path, name: str, files: staging.Files, prefer: str, for_egpu: bool) -> dict[str, sources.Source]:
    try:
        chosen = staging.choose(files, prefer, for_egpu, insists=prefer == "dmonitoring")
    except KilnError as error:
        return sources.missing(f"cannot take the staged model {name}: {error}")
    return sources.canonical({key: sources.Local(file, os.path.relpath(file, root)) for key, file in chosen.items()})
