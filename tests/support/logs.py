"""Logs for tests, written as a comma device writes them."""

import bz2

import zstandard

from stages.footage import schema

START_S, FIRST_ID = 100.0, 40  # the time and the id of a route's first frame
_KINDS = {name: (kind, struct) for kind, (name, struct) in schema.KINDS.items()}


def seconds(frame):
    return START_S + frame / 20


def event(name, frame, **fields):
    """An event that is logged a little before that frame of the route ends."""
    structs, (kind, struct) = schema.load(), _KINDS[name]
    message = structs.Event.new_message(logMonoTime=round((seconds(frame) - 0.01) * 1e9), kind=kind)
    message.body.as_struct(getattr(structs, struct)).from_dict(fields)
    return message.to_bytes()


def index(name, frames, segment=0):
    """Says that a video holds these frames of the route."""
    return [
        event(name, n + 1, frameId=FIRST_ID + n, segmentNum=segment, segmentId=at, timestampEof=round(seconds(n) * 1e9))
        for at, n in enumerate(frames)
    ]


def write_log(path, events):
    pack = {".bz2": bz2.compress, ".zst": zstandard.compress}.get(path.suffix, bytes)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pack(b"".join(events)))
    return path
