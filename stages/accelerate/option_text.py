"""How the tuning file spells a kernel, and tinygrad's options for it."""

import re
from collections.abc import Iterable
from typing import Any

from stages.accelerate import patches

_NO_OPTIONS = "none"
_OPTION = re.compile(r"([A-Z]+)(?::(\d+):(\d+|-?\d+(?:,\d+)+))?")


def kernel_key(tree: Any) -> str:
    """A hash of the kernel's operations, shapes and types, before any options."""
    return str(tree.key.hex()[:16])


def numbers(values: int | tuple[int, ...]) -> str:
    return ",".join(map(str, values)) if isinstance(values, tuple) else str(values)


def integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def options_to_text(options: Iterable[Any]) -> str:
    words = (each.op.name + ("" if each.axis is None else f":{each.axis}:{numbers(each.arg)}") for each in options)
    return " ".join(words) or _NO_OPTIONS


def options_from_text(text: str) -> tuple[Any, ...]:
    """Raises ValueError for text that spells no options."""
    option, kinds, options = patches.OPTION.current, patches.OPTION_KINDS.current, []
    for word in () if text == _NO_OPTIONS else text.split():
        if not (match := _OPTION.fullmatch(word)) or match[1] not in kinds.__members__:
            raise ValueError(f"{word!r} is not an option")
        amounts = integers(match[3]) if match[3] else ()
        where = (int(match[2]), amounts if len(amounts) > 1 else amounts[0]) if amounts else ()
        options.append(option(kinds[match[1]], *where))
    return tuple(options)
