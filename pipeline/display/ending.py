"""Where a build's account goes, and how it ends."""

import contextlib
from collections.abc import Mapping
from typing import Any, TextIO

from pipeline.display import junit
from pipeline.execute.outcome import Observer, Outcome
from pipeline.plan.paths import Paths


def output_stream(file: Any) -> contextlib.AbstractContextManager[TextIO]:
    return open(file, "w", encoding="utf-8") if isinstance(file, str) else contextlib.nullcontext(file)


def end(paths: Paths, observer: Observer, outcomes: Mapping[str, Outcome]) -> None:
    observer.end(outcomes)
    with contextlib.suppress(OSError):  # a full disk has failed the build already
        junit.write(paths.junit, outcomes)
