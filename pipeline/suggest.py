"""The nearest valid name, for every message about a typo."""

import difflib
from collections.abc import Iterable


def suggest(name: str, valid: Iterable[str]) -> str:
    names = list(valid)
    by_folded = {known.casefold(): known for known in names}
    if nearest := difflib.get_close_matches(name.casefold()[:200], by_folded, 1):
        return f"did you mean {by_folded[nearest[0]]}?"
    return f"use one of {', '.join(names[:12])}{', ...' if len(names) > 12 else ''}" if names else "there are none"
