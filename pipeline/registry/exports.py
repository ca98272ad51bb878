"""A model's `exports`. A format's options are the fields of its class, and `split`."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, get_type_hints

import msgspec

from pipeline.registry import formats, schema
from pipeline.registry.checking import convert
from pipeline.registry.document import Document, Where
from pipeline.text import suggest
from stages.export import format


@dataclass(frozen=True)
class WantedExport:
    export: format.Export
    split: schema.Split
    where: Where


@functools.cache
def options_of(name: str) -> type[schema.Entry]:
    kind = formats.class_of(name)
    hints = get_type_hints(kind)
    fields = [(field.name, hints[field.name], field.default) for field in dataclasses.fields(kind)]
    options: Any = msgspec.defstruct(
        name, [*fields, ("split", schema.Split, schema.Split())], bases=(schema.Entry,), frozen=True
    )
    return options  # type: ignore[no-any-return]


def resolve(document: Document, where: Where, entry: schema.Exports) -> dict[str, WantedExport]:
    items = entry if isinstance(entry, tuple) else (entry,)
    wanted: dict[str, WantedExport] = {}
    for index, item in enumerate(items):
        place = (*where, index) if isinstance(entry, tuple) else where
        for name, given in ({item: None} if isinstance(item, str) else item).items():
            here = place if isinstance(item, str) else (*place, name)
            if not formats.exists(name):
                raise document.error(here, f"there is no format {name!r}: {suggest(name, formats.names())}")
            if name in wanted:
                raise document.error(here, f"{name} is listed twice, and a model has one export of each format")
            options = msgspec.structs.asdict(convert(document, here, {} if given is None else given, options_of(name)))
            split = options.pop("split")
            wanted[name] = WantedExport(formats.class_of(name)(**options), split, here)
    return wanted
