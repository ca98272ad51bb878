"""Pushes to the remote cache in the background, so that no step waits for an upload."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from pipeline.cache.local import Entry
from pipeline.cache.remote import RemoteCache
from pipeline.cache.timeouts import Unusable

_AT_ONCE = 4


class Pushes:
    def __init__(self, remote: RemoteCache, cache: Path) -> None:
        self._remote, self._cache = remote, cache
        self._pool = ThreadPoolExecutor(_AT_ONCE)
        self._steps: list[list[Future[None]]] = []
        self._failure: str | None = None

    def add(self, entries: Iterable[Entry], outputs: Mapping[str, str], is_new: bool, kept: Iterable[str] = ()) -> None:
        """What is new replaces what is there, which mends a damaged blob. The rest is sent only where it is missing."""

        def push() -> None:
            for entry in entries:
                if is_new or not self._remote.has(entry.key):
                    self._remote.push(entry, outputs)

        parts = [self._pool.submit(self._attempt, self._remote.push_kept, name, self._cache) for name in kept]
        self._steps.append([*parts, self._pool.submit(self._attempt, push)])

    def _attempt(self, push: Callable[..., None], *arguments: object) -> None:
        if self._failure:  # each further try could wait as long
            raise Unusable(self._failure)
        try:
            push(*arguments)
        except Unusable as error:
            self._failure = str(error)
            raise

    def finish(self) -> str | None:
        """Waits for all of them, and says what failed."""
        self._pool.shutdown()
        errors = [next(filter(None, (part.exception() for part in parts)), None) for parts in self._steps]
        if not (failed := list(filter(None, errors))):
            return None
        count = f"{len(failed)} of {len(errors)} steps"
        return f"the push to {self._remote.settings.shown} failed for {count} ({self._failure or failed[0]})"
