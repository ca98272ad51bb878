"""Holds a word that is bound for a registry, such as a flag's value or a folder's name, to the schema's rule."""

from typing import Any, get_args

import msgspec

from modelkiln_runtime.errors import KilnError


def require(word: str, kind: Any, what: str) -> str:
    try:
        msgspec.convert(word, kind)
    except msgspec.ValidationError:
        raise KilnError(f"{what} must be {get_args(kind)[1].description}, but is {word!r:.80}") from None
    return word
