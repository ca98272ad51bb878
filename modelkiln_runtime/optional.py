"""How the runtime reaches fast/, which uses tinygrad's private names, and which a fork may leave out."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

from .errors import ReleaseError, first_line

Result = TypeVar("Result")


def report(name: str, error: Exception) -> None:
    logging.getLogger(__package__).info("running without %s: %s", name, first_line(error))


def way(name: str) -> Callable[[Callable[..., Result]], Callable[..., Result | None]]:
    """Decorates a function that imports and tries something optional.

    It runs once for each set of arguments. If it fails in any way, it gives None, and the caller does without.
    """

    def decorate(attempt: Callable[..., Result]) -> Callable[..., Result | None]:
        @functools.cache
        def once(*arguments: str) -> Result | None:
            try:
                return attempt(*arguments)
            except Exception as error:
                report(" on ".join((name, *arguments)), error)
                return None

        return once

    return decorate


@contextlib.contextmanager
def required_for(feature: str) -> Iterator[None]:
    """Surrounds the use of fast/ by a feature that cannot do without it."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if str(getattr(error, "name", "")).startswith(f"{__package__}.fast"):
            raise ReleaseError(f"{feature} needs the folder modelkiln_runtime/fast: put it back") from error
        raise ReleaseError(
            f"{feature} needs private names that this tinygrad lacks ({first_line(error)}): use an earlier tinygrad"
        ) from error
