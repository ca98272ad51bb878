"""Bounds the wait for a remote cache. Its libraries retry for minutes, and a hung mount never returns at all."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")
_SLUGGISH = 0.2  # a share of the timeout


class Unusable(Exception):
    """The remote cache cannot do this. The text says why, and holds no credentials."""


class Timeouts:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._state = threading.Condition()
        self._sluggish_since: float | None = None
        self.lost: str | None = None  # the reason; once it is set, every call fails at once

    def lose(self, reason: str) -> None:
        with self._state:
            self.lost = self.lost or reason
            self._state.notify_all()

    def ask(self, work: Callable[[], T]) -> T:
        """Makes a small request. A cache that answers each one just in time is given up as well."""
        start = time.monotonic()
        result = self.wait(work, lambda: False)
        if (now := time.monotonic()) - start < self._timeout_s * _SLUGGISH:
            self._sluggish_since = None
        elif now - (since := self._sluggish_since or start) > self._timeout_s * 2:
            self.lose("it answers too slowly")
        else:
            self._sluggish_since = since
        return result

    def wait(self, work: Callable[[], T], is_moving: Callable[[], bool]) -> T:
        """`is_moving` is asked each time that the timeout passes, and can grant as long again."""
        ended: dict[str, Any] = {}

        def attempt() -> None:
            try:
                ended["result"] = work()
            except Exception as error:
                ended["error"] = error
            with self._state:
                self._state.notify_all()

        if not self.lost:
            threading.Thread(target=attempt, daemon=True).start()  # so that one which hangs is left behind
        while not ended:
            if self.lost:
                raise Unusable(self.lost)
            with self._state:
                woken = self._state.wait_for(lambda: ended or self.lost, self._timeout_s)
            if not woken and not is_moving() and not ended:
                self.lose(f"it is down, or too slow: gave up after {self._timeout_s:g} s")
        if "error" in ended:
            raise ended["error"]
        return cast(T, ended["result"])
