"""What a publish needs of the place that it writes to."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from modelkiln_runtime.errors import KilnError
from stages.forks.publication import Upload


@dataclass(frozen=True)
class Copy:
    """The content that a file of the destination has before the changes begin."""

    of: str


Source = Upload | Copy
Step = Mapping[str, Source | None]  # what to put under each name; None removes the file


class Destination(ABC):
    """A name is a path within the destination. Every failure is a KilnError."""

    shown: str  # its address, without credentials
    base_url: str | None = None  # where it is served, if its address tells

    def __init__(self, own_folder: str) -> None:
        self.own_folder = own_folder

    @abstractmethod
    def close(self) -> None:
        """Ends any transfer that is still running."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Returns None if there is no such file."""

    @abstractmethod
    def existing(self, names: Collection[str]) -> set[str]:
        """Those of the files that are there."""

    @abstractmethod
    def holds(self, upload: Upload) -> bool:
        """Whether the file there, which exists, is the same. A catalog cannot tell us, since files get damaged."""

    @abstractmethod
    def apply(self, new: Mapping[str, Upload], steps: Sequence[Step], confirm: Callable[[], None]) -> None:
        """Adds the `new` files, which no catalog lists yet, and then takes the steps in order.

        `confirm` is called at the last moment at which an error changes nothing.
        """


class StagedDestination(Destination):
    """A place that cannot change many files at once. All is sent first, so that the steps only have to move files."""

    def apply(self, new: Mapping[str, Upload], steps: Sequence[Step], confirm: Callable[[], None]) -> None:
        staging = f"{self.own_folder}/staging"
        sources = [(name, source) for step in steps for name, source in step.items() if source]
        places = [f"{staging}/{number}" for number in range(len(sources))]
        self._clear(staging)  # a publish that was killed leaves files there
        try:
            try:
                self._put([(name, name, upload) for name, upload in new.items()])
                self._put([(place, *each) for place, each in zip(places, sources, strict=True)])
            except KilnError:
                with contextlib.suppress(KilnError):
                    self._remove(new)
                raise
            confirm()
            staged = iter(places)
            for step in steps:
                self._move([(next(staged), name, source) for name, source in step.items() if source])
                self._remove([name for name, source in step.items() if not source])
        finally:
            with contextlib.suppress(KilnError):  # the next publish tries again
                self._clear(staging)

    @abstractmethod
    def _put(self, files: Sequence[tuple[str, str, Source]]) -> None:
        """Writes each file whole or not at all. Each is given as its place, its final name and its source."""

    @abstractmethod
    def _move(self, files: Sequence[tuple[str, str, Source]]) -> None:
        """Gives each file that `_put` wrote the name that it was meant for."""

    @abstractmethod
    def _remove(self, names: Collection[str]) -> None:
        """A file that is not there is no error."""

    @abstractmethod
    def _clear(self, folder: str) -> None:
        """Removes the files in a folder of our own."""
