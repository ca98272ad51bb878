"""Options whose values are KEY=VALUE."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.commands.parser import CommandArgument, UsageError
from pipeline.registry.document import Document


def pairs(name: str, help: str) -> CommandArgument:
    return CommandArgument(name, action="append", default=[], metavar="KEY=VALUE", help=help)


SET = pairs("--set", "a model's key of the registry, such as behavior_version=v15")


def texts_of(option: str, words: Sequence[str]) -> dict[str, str]:
    split = [word.partition("=") for word in words]
    if bad := [key for key, sign, _ in split if not sign or not key]:
        raise UsageError(f"{option} takes KEY=VALUE, not {bad[0]!r}")
    return {key: value for key, _, value in split}


def values_of(option: str, words: Sequence[str]) -> dict[str, Any]:
    """Each value is read as YAML, as it would be in a registry."""
    found = {}
    for key, text in texts_of(option, words).items():
        document = Document(Path(f"{option} {key}"), os.fsencode(text))
        document.type_extra({key: document.data})
        found[key] = document.data
    return found
