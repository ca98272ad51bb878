"""A running stage's line to the pipeline. Outside a build nobody listens, and every call does nothing."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

from stages.protocol.messages import Alone, Event, Note, Progress, Provisional, Want, encode_event

_PROGRESS_INTERVAL_S = 0.1


class Channel:
    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._last_progress, self._shows_notes = 0.0, True
        self._may_stay_warm = self._is_provisional = False

    def connect(self, line: socket.socket | None) -> None:
        self._socket = line

    def begin_request(self) -> None:
        self._may_stay_warm = self._is_provisional = False

    @property
    def is_staying_warm(self) -> bool:
        """A process that met a fault ends, since the fault may have left its mark in memory."""
        return self._may_stay_warm and not self._is_provisional

    def send(self, event: Event) -> None:
        if self._socket:
            self._socket.sendall(encode_event(event))

    def _ask(self, event: Event) -> None:
        self.send(event)
        if self._socket:
            self._socket.recv(1)

    def want(self, name: str) -> None:
        """Has a file of the local cache brought from the remote one, if it is there, and pushed after the step."""
        self._ask(Want(name))

    def progress(self, done: int, total: int | None, unit: str) -> None:
        """Reports, say, 12 of 90 "kernels". Cheap enough to call in a loop."""
        if done == total or time.monotonic() - self._last_progress > _PROGRESS_INTERVAL_S:
            self._last_progress = time.monotonic()
            self.send(Progress(done, total, unit))

    def note(self, text: str) -> None:
        """Shows the user one line."""
        if self._shows_notes:
            self.send(Note(text, is_of_stage=True))

    def mute_notes(self) -> None:
        """It holds for the rest of the process, so only a stage's child calls it."""
        self._shows_notes = False

    def provisional(self, reason: str) -> None:
        """Says that this run met a fault that may pass, such as a timeout. The user is shown the reason.

        The outputs serve this build, but are never cached or pushed, and the next build runs the step again.
        """
        self._is_provisional = True
        self.send(Provisional(reason))

    def stay_warm(self) -> None:
        """Lets this process serve further requests of its kind, such as compiles, if this one succeeds."""
        self._may_stay_warm = True

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Has every other step paused meanwhile, for timing. Take no lock inside: a paused step may hold it."""
        self._ask(Alone(True))
        try:
            yield
        finally:
            self.send(Alone(False))


channel = Channel()
