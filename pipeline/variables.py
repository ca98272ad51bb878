"""The `name=value` words of a command line."""

import re
from collections.abc import Collection, Iterable
from typing import Annotated, Literal, get_args, get_origin

import msgspec

from modelkiln_runtime.errors import KilnError
from pipeline.text import suggest


class Variables(msgspec.Struct, frozen=True):
    target: str | None = None
    all: bool = False
    cross: bool | None = None  # overrides the target's own
    cluster: str | None = None
    shard: str | None = None
    progress: Literal["auto", "plain", "json"] = "auto"
    progress_range: str | None = None
    minutes: Annotated[float, msgspec.Meta(gt=0, le=1e6)] = 5

    def command(self, words: str) -> str:
        """Formats a command to suggest to the user, with the same `target` and `cross` as the current one."""
        given = {"target": self.target, "cross": None if self.cross is None else str(self.cross).lower()}
        return f"`modelkiln {''.join(f'{name}={value} ' for name, value in given.items() if value)}{words}`"


# The help shows each variable with an example of a value, and what it does.
MEANINGS = {
    "target": ("NAME", "build for another target, or for several: car,egpu"),
    "all": ("true", "also build the models that are on demand"),
    "cross": ("true", "build without the target's device"),
    "cluster": ("ADDRESS", "compile and validate on the workers of a dask scheduler"),
    "shard": ("2/5", "build only this share of the models"),
    "progress": ("KIND", "auto, plain, or json: lines with a fraction from 0 to 1"),
    "progress_range": ("0.2:0.9", "keep that fraction within a range"),
    "minutes": ("5", "how long `tune` searches for each model"),
}
_KINDS = {field.name: field.type for field in msgspec.structs.fields(Variables)}


def assignment(word: str) -> tuple[str, str] | None:
    """The name and the value, if the word has a variable's form."""
    match = re.fullmatch(r"([A-Za-z_][\w-]*)=(.*)", word, re.DOTALL)
    return (match[1], match[2]) if match else None


def read_variables(words: Iterable[str], allowed: Collection[str] = _KINDS) -> Variables:
    """Reads the `name=value` words, and ignores the others."""
    values = {}
    for name, text in filter(None, map(assignment, words)):
        if name not in _KINDS:
            raise KilnError(f"there is no variable {name}: {suggest(name, allowed)}")
        if name not in allowed:
            raise KilnError(f"this command takes no variable {name}, only {' and '.join(allowed)}")
        try:
            values[name] = msgspec.convert(text, _KINDS[name], strict=False)
        except msgspec.ValidationError:
            if get_origin(_KINDS[name]) is Literal:
                raise KilnError(f"there is no {name}={text}: {suggest(text, choices(name))}") from None
            kind = "a number above 0" if name == "minutes" else "true or false"
            raise KilnError(f"{name} is {kind}, not {text!r}") from None
    return Variables(**values)


def choices(name: str) -> list[str]:
    """A variable's values, where it has only a few."""
    kind = _KINDS.get(name)
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return ["true", "false"] if bool in (kind, *get_args(kind)) else []
