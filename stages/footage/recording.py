"""Reads footage as a drive: frame by frame, with all that its log says of each."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from stages.footage import sources, timeline
from stages.footage.cameras import Lens, Shot
from stages.footage.log import FrameIndex, Log, Stamp
from stages.footage.moment import Conditions, Moment, flagged_conditions
from stages.footage.pairing import paired
from stages.footage.picture import NoFrames, Picture, Size
from stages.process.channel import channel
from stages.protocol.footage import Overrides
from stages.protocol.segments import LOGS, VIDEOS, Segment, device_name, segments_of

_CONDITIONS = frozenset(each.name for each in dataclasses.fields(Conditions))
_VIEW_OF = {name: view for view, names in VIDEOS.items() for name in names}
_Frame = tuple[dict[str, Shot], tuple[Log, Stamp] | None]


class Recording:
    """Yields at least one moment, 20 to the second, and keeps none. Each iteration reads the footage anew."""

    def __init__(
        self, footage: Path, views: Sequence[str], overrides: Overrides | None = None, usual: Conditions | None = None
    ) -> None:
        """`usual` has what to assume where neither a flag nor the log says."""
        self._footage, self._views, self._usual = footage, views, usual or Conditions()
        self.overrides = overrides or Overrides()
        self.notes: list[str] = []  # all that was assumed or skipped so far

    def __iter__(self) -> Iterator[Moment]:
        segments, usual, index = segments_of(self._footage), self._usual, -1
        for index, (shots, logged) in enumerate(self._route(segments) if segments else self._unlogged()):
            known = (timeline.conditions(*logged, self.note) if logged else {}) | flagged_conditions(self.overrides)
            conditions, shot = dataclasses.replace(usual, **known), shots[self._views[0]]
            # A segment that lacks its log was still recorded in the same car as the one before it.
            usual = dataclasses.replace(conditions, speed=usual.speed, desire=usual.desire)
            name = shot.picture.file.name if shot.picture.file else f"frame{index:05}"
            moment = Moment(name, shots, conditions, assumed=_CONDITIONS - known.keys())
            if logged and shot.view == "driver":
                moment = dataclasses.replace(moment, driver=timeline.driver(*logged, conditions.right_hand_drive))
            elif logged:
                motion, prediction = timeline.motion(*logged), timeline.prediction(*logged)
                moment = dataclasses.replace(moment, motion=motion, prediction=prediction)
            yield moment
        if index < 0:
            raise KilnError(f"{self._footage} has no frame to show: {self.notes[-1]}")

    def note(self, text: str) -> None:
        """Tells the user, once. Notes go into pages and pull requests, so they leave out where the footage lies."""
        text = text.replace(f"{self._footage.parent}/", "")
        if text not in self.notes:
            self.notes.append(text)
            channel.note(text)

    def _unlogged(self) -> Iterator[_Frame]:
        name = device_name(self._footage)
        if name in LOGS:
            raise KilnError(f"{self._footage} is a log, which has no pictures: name its segment's folder")
        if name:
            self.note(f"{self._footage.name} is read without its log: name the segment's folder to use that")
        for picture in sources.pictures(self._footage, self.note):
            yield dict.fromkeys(self._views, self._shot(picture, _VIEW_OF.get(name or "", self._views[0]))), None

    def _route(self, segments: Sequence[Segment]) -> Iterator[_Frame]:
        """A segment's values hold into the next, and the next one's log is read early for the path ahead."""
        log, ahead = Log(self.note), None
        for segment, following in itertools.pairwise([*segments, None]):
            assert segment
            indexes, ahead = log.read(segment) if ahead is None else ahead, None
            goes_on = following is not None and following.number == segment.number + 1
            for shots, place, index in self._segment(segment, indexes, log, may_be_empty=not following):
                if following and goes_on and ahead is None and index and index.ends_within(place, timeline.HORIZON_S):
                    log.forget_before(index[place])
                    ahead = log.read(following)
                yield shots, (log, index[place]) if index else None
            if following and not goes_on:
                self.note(f"the route jumps from segment {segment.number} to {following.number}, as if in one frame")
            if ahead is None:
                log = Log(self.note, log.camera)

    def _segment(
        self, segment: Segment, indexes: Mapping[str, FrameIndex], log: Log, may_be_empty: bool
    ) -> Iterator[tuple[dict[str, Shot], int, FrameIndex | None]]:
        for path in segment.unreadable:
            self.note(f"skipping {path}, which is not a file")
        names = {view: name for view in self._views if (name := segment.video(view))}
        for view in self._views:
            if view not in names:
                self.note(f"skipping the segment {segment.name}, which has no {' and no '.join(VIDEOS['road'])}")
                return
            if names[view] not in VIDEOS[view]:
                self.note(f"a segment has no {VIDEOS[view][0]}, so {names[view]} stands in for it")
        first = names[self._views[0]]
        if first not in indexes:
            self.note(f"the segment {segment.name} has no log that lists the frames of {first}")
        videos = {name: sources.pictures(segment.files[name], self.note) for name in names.values()}
        try:
            for place, pictures in paired(videos, indexes, self.note):
                shots = {
                    name: self._shot(picture, _VIEW_OF[name], log.camera, takes_flag=name == first)
                    for name, picture in pictures.items()
                }
                yield {view: shots[name] for view, name in names.items()}, place, indexes.get(first)
        except NoFrames as error:  # a drive's last segment may have only just begun
            if not may_be_empty:
                raise
            self.note(str(error))

    def _shot(self, picture: Picture, view: str, camera: Size | None = None, takes_flag: bool = True) -> Shot:
        given = self.overrides.focal_length if takes_flag else None
        return Shot(picture, Lens.of(picture.size, view, camera, given, self.note), view)
