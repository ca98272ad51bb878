"""A running stage's line to the pipeline. Outside a build nobody listens, and every call does nothing."""

import json
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_PROGRESS_INTERVAL_S = 0.1


class Channel:
    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._last_progress = 0.0

    def connect(self, line: socket.socket | None) -> None:
        self._socket = line

    def send(self, **event: Any) -> None:
        if self._socket:
            self._socket.sendall(json.dumps(event).encode() + b"\n")

    def _ask(self, **event: Any) -> None:
        self.send(**event)
        if self._socket:
            self._socket.recv(1)

    def want(self, name: str) -> None:
        """Has a file of the local cache brought from the remote one, if it is there, and pushed after the step."""
        self._ask(want=name)

    def progress(self, done: int, total: int | None, unit: str) -> None:
        """Reports, say, 12 of 90 "kernels". Cheap enough to call in a loop."""
        if done == total or time.monotonic() - self._last_progress > _PROGRESS_INTERVAL_S:
            self._last_progress = time.monotonic()
            self.send(progress=[done, total, unit])

    def note(self, text: str) -> None:
        """Shows the user one line."""
        self.send(note=text)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Has every other step paused meanwhile, for timing. Take no lock inside: a paused step may hold it."""
        self._ask(alone=True)
        try:
            yield
        finally:
            self.send(alone=False)


channel = Channel()
