"""What the pipeline sees of a stage's parameters, and what the stage gets back."""

import json
from dataclasses import dataclass, replace

import pytest

from stages.protocol.messages import Note, Progress, Request, Returned, decode_event, encode_event, unpack
from stages.protocol.params import File, Out, Params, Record, Unkeyed, flatten, relocated


@dataclass(frozen=True)
class Pair:
    file: File
    size: tuple[int, int]


@dataclass(frozen=True)
class Example(Params):
    stage = "example"

    pairs: dict[str, Pair]
    secret: Unkeyed[str]
    made: Out[Pair]
    count: Out[Record[dict[str, int]] | None] = None


EXAMPLE = Example({"a": Pair(File("/in"), (1, 2))}, "token", Pair(File("/out"), (3, 4)))


def test_files_are_named_by_their_fields_and_kept_apart_from_the_values():
    flat = flatten(EXAMPLE)
    assert (flat.inputs, flat.outputs) == ({"pairs[a].file": "/in"}, {"made.file": "/out"})
    assert flat.values == {"pairs": {"a": {"size": [1, 2]}}, "made": {"size": [3, 4]}, "writes": sorted(flat.outputs)}
    assert flat.values == json.loads(json.dumps(flat.values))  # or no receipt would ever equal a key


def test_a_stage_gets_the_same_parameters_at_other_paths_with_their_hashes(tmp_path):
    params = replace(EXAMPLE, count=Record("/count", dict[str, int]))
    paths = {"pairs[a].file": "/here", "made.file": "/new", "count": str(tmp_path / "count")}
    moved = relocated(params, paths, {"pairs[a].file": "folder", "pairs[a].file/sub/x": "11"})
    request = Request.decode(Request.of(moved, {}, "/scratch", "/cache", "/log").encode())
    got = unpack(request.packed)
    assert (request.stage, got.secret, flatten(got).values) == ("example", "token", flatten(params).values)
    assert (got.pairs["a"].file.location, got.pairs["a"].file.files) == ("/here", {"sub/x": "11"})
    got.count.write({"n": 1})
    assert got.count.read() == {"n": 1}


@pytest.mark.parametrize("event", [Progress(1, None, "bytes"), Note("two\nlines"), Returned({"a": [1]})])
def test_an_event_is_one_line(event):
    (line,) = encode_event(event).splitlines()
    assert decode_event(line) == event
