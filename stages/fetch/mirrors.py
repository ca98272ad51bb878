"""Tries the addresses of one file until one works, as patiently as their servers ask."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from modelkiln_runtime.errors import KilnError
from stages.process.channel import channel
from stages.protocol.tokens import server_of
from stages.protocol.urls import Absent, SourceError, public

T = TypeVar("T")


def _timeout_from_environment() -> float:
    text = os.environ.get("MODELKILN_HTTP_TIMEOUT") or "30"
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise KilnError(f"MODELKILN_HTTP_TIMEOUT is {text!r}: give a positive number of seconds")


@dataclass(frozen=True)
class RetryPolicy:
    timeout_s: float = field(default_factory=_timeout_from_environment)  # this limits silence, not the whole download
    rounds: int = 4  # how often each mirror is tried; a try that gains bytes restarts the count
    backoff_s: float = 0.5  # doubles with each try
    most_wait_s: float = 600  # a server that asks for a longer wait is given up


@dataclass(eq=False)
class _Mirror:
    url: str
    due: float = 0
    faults: int = 0


def try_mirrors(
    urls: Sequence[str], policy: RetryPolicy, attempt: Callable[[str], T], gained: Callable[[], int] = lambda: 0
) -> T:
    """Returns the result of the first attempt that raises no SourceError. `gained` counts the bytes received so far."""
    errors: dict[str, SourceError] = {}
    hopeful, furthest = list(map(_Mirror, urls)), gained()
    while hopeful:
        mirror = min(hopeful, key=lambda each: each.due)
        time.sleep(max(mirror.due - time.monotonic(), 0))
        try:
            return attempt(mirror.url)
        except SourceError as raised:
            error = raised
        hopeful = _after(error, mirror, hopeful, policy, has_gained=gained() > furthest)
        furthest = max(furthest, gained())
        if hopeful and not isinstance(error, Absent) and str(errors.get(mirror.url)) != str(error):
            channel.note(f"{public(mirror.url)} {error}; still trying")
        errors[mirror.url] = error
    raise KilnError("cannot download: " + "\n  and ".join(_complaints(errors)))


def _after(
    error: SourceError, mirror: _Mirror, hopeful: list[_Mirror], policy: RetryPolicy, has_gained: bool
) -> list[_Mirror]:
    """Returns the mirrors that are still worth a try. A server's request to wait applies to all of its addresses."""
    neighbours = [each for each in hopeful if server_of(each.url) == server_of(mirror.url)]
    if not error.passing:
        for each in neighbours:  # their server is answering
            each.faults = 0
        return [each for each in hopeful if each is not mirror]
    if error.wait_s > policy.most_wait_s:
        return [each for each in hopeful if each not in neighbours]
    for each in neighbours if error.wait_s else [mirror]:
        each.faults = 0 if has_gained else each.faults + 1
        each.due = time.monotonic() + max(error.wait_s, policy.backoff_s * 2 ** max(each.faults - 1, 0))
    return [each for each in hopeful if each.faults < policy.rounds]


def _complaints(errors: dict[str, SourceError]) -> list[str]:
    """Lists the errors, and only counts the 404s: most of the addresses that a ref expands to never held the file."""
    absent = [url for url, error in errors.items() if isinstance(error, Absent)]
    unsaid = absent[1:] if len(absent) > 3 else []
    said = [f"{public(url)} {error}" for url, error in errors.items() if url not in unsaid]
    return said + [f"{len(unsaid)} more addresses have no such file"] * bool(unsaid)
