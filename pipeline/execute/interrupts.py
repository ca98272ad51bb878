"""Lets outputs that are being stored or placed arrive whole, even if the build is interrupted."""

import contextlib
import threading
from collections.abc import Iterator

from pipeline.target.fork_servers import Cancelled


class UninterruptedWrites:
    """doit's threads outlive an interrupt, and Python removes their scratch folders as it exits.

    That would empty a folder which a thread had meanwhile moved to its new place.
    """

    def __init__(self) -> None:
        self._writers: set[int] = set()  # their threads
        self._changed, self._is_closed = threading.Condition(), False

    def close(self) -> None:
        """Waits for the writes that have begun, and allows no more. A further Ctrl-C cannot cut that short."""
        while True:
            with contextlib.suppress(KeyboardInterrupt), self._changed:
                self._is_closed = True
                self._changed.wait_for(lambda: self._writers <= {threading.get_ident()})
                return

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._changed:
            if self._is_closed:
                raise Cancelled
            self._writers.add(threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._writers.remove(threading.get_ident())
                self._changed.notify_all()
