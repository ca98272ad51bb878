"""Lets the first compile of an architecture run alone, so that the others can relink from it, here or on a cluster."""

import contextlib
import threading
from collections.abc import Iterator


class Turns:
    def __init__(self) -> None:
        self._gates: dict[str, threading.Lock] = {}
        self._compiled: set[str] = set()

    @contextlib.contextmanager
    def taking(self, architecture: str | None) -> Iterator[None]:
        """If the first one fails, the next takes its place."""
        if architecture:
            with self._gates.setdefault(architecture, threading.Lock()):
                if architecture not in self._compiled:
                    yield
                    self._compiled.add(architecture)
                    return
        yield
