"""Reads footage as a drive: frame by frame, with all that its log says of each. Start reading this folder here."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from stages.footage import cameras
from stages.footage.moment import Conditions, Moment
from stages.process.channel import channel
from stages.protocol.footage import Overrides


class Recording:
    """Yields at least one moment, 20 to the second, and keeps none. Each iteration reads the footage anew."""

    def __init__(self, footage: Path, views: Sequence[str], overrides: Overrides | None = None) -> None:
        self._footage, self._views, self.overrides = footage, views, overrides or Overrides()
        self.notes: list[str] = []  # all that was assumed or skipped so far

    def __iter__(self) -> Iterator[Moment]:
        conditions = Conditions(tuple(self.overrides.calibration or (0, 0, 0)))
        for index, shots in enumerate(cameras.shots(self._footage, self._views, self.overrides.focal_length)):
            file = shots[self._views[0]].file
            yield Moment(file.name if file else f"frame{index:05}", index / 20, shots, conditions)

    def note(self, text: str) -> None:
        """Tells the user, once."""
        if text not in self.notes:
            self.notes.append(text)
            channel.note(text)
