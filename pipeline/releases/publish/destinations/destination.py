"""What a publish needs of the place that it writes to."""

import contextlib
import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from modelkiln_runtime.errors import KilnError
from stages.forks.publication import Upload

_CLAIM = ".claim"  # ends the name of the file that a publish stages first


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
    """A place that cannot change many files at once. All is sent first, so that the steps only have to move files.

    A lock would outlive a publish that is killed. So each publish removes what others have staged, and one that is
    still running then stops as if it had been killed.
    """

    def apply(self, new: Mapping[str, Upload], steps: Sequence[Step], confirm: Callable[[], None]) -> None:
        staging = f"{self.own_folder}/staging"
        self._clear(self._files_in(staging))
        sources = [(name, source) for step in steps for name, source in step.items() if source]
        if not new and not sources:
            confirm()
            self._remove([name for step in steps for name in step])
            return
        own = f"{staging}/{os.urandom(8).hex()}"
        claim = Upload.of_bytes(f"{own}{_CLAIM}", b"a publish is running\n")
        places = [f"{own}-{number}" for number in range(len(sources))]
        try:
            self._put([(claim.name, claim.name, claim)])
            try:
                self._put([(name, name, upload) for name, upload in new.items()])
                self._put([(place, *each) for place, each in zip(places, sources, strict=True)])
            except KilnError:
                self._check_claim(claim.name)  # another publish may be about to list these very files
                with contextlib.suppress(KilnError):
                    self._remove(new)
                raise
            # Two that began in the same instant both still have their claims.
            self._clear([name for name in self._check_claim(claim.name) if not name.startswith(own)])
            confirm()
            self._take(steps, iter(places), claim.name)
        finally:
            with contextlib.suppress(KilnError):  # the next publish tries again
                staged = self._files_in(staging)
                self._clear([name for name in staged if claim.name in staged or name.startswith(own)])

    def _take(self, steps: Sequence[Step], places: Iterator[str], claim: str) -> None:
        try:
            for step in steps:
                self._move([(next(places), name, source) for name, source in step.items() if source])
                self._remove([name for name, source in step.items() if not source])
        except KilnError:
            self._check_claim(claim)
            raise

    def _check_claim(self, claim: str) -> list[str]:
        """Returns all that is staged."""
        if claim not in (staged := self._files_in(posixpath.dirname(claim))):
            raise KilnError(f"another publish to {self.shown} has begun meanwhile: publish again once it has ended")
        return staged

    def _clear(self, staged: Collection[str]) -> None:
        """Claims go first, so that a publish which misses a file can tell why."""
        self._remove(sorted(staged, key=lambda name: not name.endswith(_CLAIM)))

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
    def _files_in(self, folder: str) -> list[str]:
        """Names the files that a folder of our own holds now."""
