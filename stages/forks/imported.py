"""What a fork's `importing.py` makes of that fork's catalog. Its `read` takes the JSON, and returns `ImportedModel`s.

`read` raises a ValueError for a catalog that is malformed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from modelkiln_runtime.format import records

T = TypeVar("T")


@dataclass(frozen=True)
class ImportedModel:
    id: str  # as the catalog spells it
    keys: dict[str, Any]  # its keys in the registry, but for `onnx`, `targets` and `exports`
    export_options: dict[str, Any]  # those that the catalog requires; None stands for an option's default
    is_big: bool  # whether it is made from the `big_` files, for the eGPU alone
    also_on_egpu: bool = False  # whether a small model has an eGPU build too
    ref: str | None = None  # the commit of openpilot that has its ONNX files
    id_key: str | None = None  # the key of `catalog.extra` that keeps `id`, if the registry may call it otherwise


def entries(content: Any, list_key: str, kind: type[T]) -> Iterator[tuple[T, dict[str, Any]]]:
    """Yields each entry as the dataclass `kind`, with the keys that `kind` does not have."""
    if not isinstance(content, dict) or not isinstance(content.get(list_key), list):
        raise ValueError(f"it has no list `{list_key}`")
    first = next(iter(kind.__annotations__))
    for number, entry in enumerate(content[list_key], 1):
        if not isinstance(entry, dict) or not isinstance(entry.get(first), str):
            raise ValueError(f"entry {number} of `{list_key}` has no text as its `{first}`")
        try:
            known = records.decode(kind, entry)
        except ValueError as error:
            problem = str(error).removeprefix(f"{kind.__name__}.")
            raise ValueError(f"in entry {number}, {entry[first]!r:.70}, {problem}") from None
        yield known, {key: value for key, value in entry.items() if key not in kind.__annotations__}
