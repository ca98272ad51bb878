"""The `name=value` words of a command line."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal, get_args, get_origin

import msgspec

from modelkiln_runtime.errors import KilnError
from pipeline.text import suggest


class Variables(msgspec.Struct, frozen=True):
    target: str | None = None
    all: bool = False  # models that are on demand too
    cross: bool | None = None  # overrides the target's own
    cluster: str | None = None  # a dask scheduler's address
    shard: str | None = None
    progress: Literal["auto", "plain", "json"] = "auto"
    progress_range: str | None = None  # "0.2:0.9", for JSON lines
    minutes: Annotated[float, msgspec.Meta(gt=0, le=1e6)] = 5  # that `tune` may search, for each model


def take_variables(arguments: Sequence[str]) -> tuple[Variables, list[str]]:
    """Returns the variables, and the other arguments."""
    kinds = {field.name: field.type for field in msgspec.structs.fields(Variables)}
    values, others = {}, []
    for argument in arguments:
        if not (match := re.fullmatch(r"([A-Za-z_][\w-]*)=(.*)", argument, re.DOTALL)):
            others.append(argument)
            continue
        name, text = match.groups()
        if name not in kinds:
            raise KilnError(f"there is no variable {name}: {suggest(name, kinds)}")
        try:
            values[name] = msgspec.convert(text, kinds[name], strict=False)
        except msgspec.ValidationError:
            if get_origin(kinds[name]) is Literal:
                raise KilnError(f"there is no {name}={text}: {suggest(text, get_args(kinds[name]))}") from None
            kind = "a number above 0" if name == "minutes" else "true or false"
            raise KilnError(f"{name} is {kind}, not {text!r}") from None
    return Variables(**values), others
