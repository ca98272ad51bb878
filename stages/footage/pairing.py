"""Pairs the frames of a segment's cameras, which may begin, end and drop frames apart."""

from collections.abc import Iterator, Mapping

from stages.footage.log import FrameIndex
from stages.footage.picture import RATE, Note, Picture

_SAME_MOMENT_S = 0.5 / RATE


def paired(
    videos: Mapping[str, Iterator[Picture]], indexes: Mapping[str, FrameIndex], note: Note
) -> Iterator[tuple[int, dict[str, Picture]]]:
    """Yields each moment that every video has: its place in the first video, and its pictures by video."""
    is_logged, names = videos.keys() <= indexes.keys(), " and ".join(videos)
    if len(videos) > 1 and not is_logged:
        note(f"no log says which frames of {names} go together: assuming that they begin together and drop none")
    streams = {name: enumerate(video) for name, video in videos.items()}
    heads: dict[str, tuple[int, Picture]] = {}
    while True:
        for name in [name for name in streams if name not in heads]:
            if head := next(streams[name], None):
                heads[name] = head
        if len(heads) < len(streams):
            if heads:
                note(f"{' and '.join(heads)} goes on after the other camera ends: skipping those frames")
            return
        times = {name: indexes[name][at].seconds if is_logged else at / RATE for name, (at, _) in heads.items()}
        if early := [name for name in heads if times[name] < max(times.values()) - _SAME_MOMENT_S]:
            note(f"skipping frames that only one of {names} has")
            heads = {name: head for name, head in heads.items() if name not in early}
        else:
            yield heads[next(iter(videos))][0], {name: heads.pop(name)[1] for name in videos}
