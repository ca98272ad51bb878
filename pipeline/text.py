"""Numbers, lists and changes as the commands print them, and the nearest valid name to a typo."""

import difflib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from stages.protocol.messages import Progress

_DIGEST = re.compile(r"\b([0-9a-f]{12})(?:[0-9a-f]{28}|[0-9a-f]{52})\b")


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or f'{one}s'}"


def some_of(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def change(name: str, old: Any, new: Any) -> str:
    return f"{name}: {value(old)} \u2192 {value(new)}"


def value(data: Any) -> str:
    if data is None:
        return "unset"
    return _DIGEST.sub(r"\1", data if isinstance(data, str) else json.dumps(data, ensure_ascii=False))


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def milliseconds(time: float) -> str:
    return f"{time:.0f} ms" if time >= 100 else f"{time:.3g} ms"


def amount(progress: Progress) -> str:
    done, total, unit = progress.done, progress.total, progress.unit
    if unit == "bytes":
        return f"{size(done)} of {size(total)}" if total else size(done)
    return f"{done:,} of {total:,} {unit}" if total else f"{done:,} {unit}"


def suggest(name: str, valid: Iterable[str]) -> str:
    names = list(valid)
    by_folded = {known.casefold(): known for known in names}
    if nearest := difflib.get_close_matches(name.casefold()[:200], by_folded, 1):
        return f"did you mean {by_folded[nearest[0]]}?"
    return f"use one of {', '.join(names[:12])}{', ...' if len(names) > 12 else ''}" if names else "there are none"


def markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(markdown_text, cells))} |"


def markdown_text(text: str) -> str:
    """Escapes Markdown. An underscore inside a word means nothing there, so it is left alone to keep names readable."""
    return re.sub(r"[\\`*~\[\]<>|&$@#!]|(?<!\w)_|_(?![^\W_])|:(?=//)", r"\\\g<0>", " ".join(text.split()))
