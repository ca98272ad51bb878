"""Splitting a file, finding its parts, and reading them as one."""

import hashlib
import io
import os
import random
import resource
import tracemalloc

import pytest

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import parts

both_schemes = pytest.mark.parametrize("scheme", ["parts", "chunks"])


def split(tmp_path, data, scheme, part_bytes, name="m.pkl"):
    (tmp_path / "source").write_bytes(data)
    return parts.split(tmp_path / "source", tmp_path / "out", name, scheme, part_bytes)


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def test_names_and_indexes_are_those_that_forks_read(tmp_path):
    split(tmp_path, b"abcde", "parts", 3)
    index = f"{hashlib.sha256(b'abcde').hexdigest()}  m.pkl\n".encode()
    assert contents(tmp_path / "out") == {"m.pkl.p00": b"abc", "m.pkl.p01": b"de", "m.pkl.sha256": index}
    split(tmp_path, b"abcde", "chunks", 3)
    chunks = {"m.pkl.chunk01of02": b"abc", "m.pkl.chunk02of02": b"de", "m.pkl.chunkmanifest": b"2"}
    assert contents(tmp_path / "out") == chunks


def test_any_sequence_of_splits_leaves_just_the_last_and_joins_back(tmp_path):
    rng, name = random.Random(1), "mö del[1].pkl"
    for _ in range(60):
        scheme, part_bytes = rng.choice(["parts", "chunks"]), rng.randint(2, 50)
        data = rng.randbytes(part_bytes * rng.randint(1, 12) + rng.choice([-1, 0, 1]))
        written = split(tmp_path, data, scheme, part_bytes, name)
        assert parts.find(tmp_path / "out" / name) == written
        assert set(contents(tmp_path / "out")) == {path.name for path in written} | {parts.index_name(name, scheme)}
        assert all(0 < path.stat().st_size <= part_bytes for path in written)
        parts.join(tmp_path / "out" / name, tmp_path / "whole")
        assert (tmp_path / "whole").read_bytes() == data


def test_joined_reads_and_seeks_like_the_whole_file():
    rng = random.Random(2)
    for _ in range(40):
        pieces = [rng.randbytes(rng.choice([0, 1, 700, 9000])) for _ in range(rng.randint(0, 6))]
        whole, reader = io.BytesIO(b"".join(pieces)), parts.joined([io.BytesIO(piece) for piece in pieces])
        for _ in range(20):
            position, count = rng.randint(0, sum(map(len, pieces)) + 5), rng.choice([0, 1, 800, 20000])
            assert reader.seek(position) == whole.seek(position)
            assert reader.read(count) == whole.read(count)
            ours, theirs = bytearray(count), bytearray(count)
            assert (reader.readinto(ours), ours, reader.tell()) == (whole.readinto(theirs), theirs, whole.tell())
        assert reader.seek(0, io.SEEK_END) == whole.seek(0, io.SEEK_END)


@pytest.mark.parametrize(("scheme", "most"), [("parts", 100), ("chunks", 99)])
def test_more_parts_than_can_be_named_are_refused_and_the_old_ones_stay(tmp_path, scheme, most):
    assert split(tmp_path, bytes(most), scheme, 1) == parts.find(tmp_path / "out/m.pkl")
    before = contents(tmp_path / "out")
    with pytest.raises(KilnError, match=f"would need {most + 1} {scheme}"):
        split(tmp_path, bytes(most + 1), scheme, 1)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("data", "scheme", "part_bytes", "name", "message"),
    [
        (b"", "parts", 1, "m", "is empty"),
        (b"a", "bits", 1, "m", "unknown split scheme"),
        (b"a", "parts", 0, "m", "positive size"),
        (b"a", "parts", 1, "../m", "no folder"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, data, scheme, part_bytes, name, message):
    with pytest.raises(KilnError, match=message):
        split(tmp_path, data, scheme, part_bytes, name)
    assert set(contents(tmp_path)) == {"source"}


def test_a_failed_write_keeps_the_old_parts(tmp_path):
    split(tmp_path, b"abcde", "parts", 3)
    before, limits = contents(tmp_path / "out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    (tmp_path / "source").write_bytes(bytes(5000))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(KilnError, match="cannot split"):
            parts.split(tmp_path / "source", tmp_path / "out", "m.pkl", "parts", 4000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path / "out") == before


def test_a_failed_swap_puts_the_old_parts_back(tmp_path):
    split(tmp_path, b"abcde", "parts", 3)
    (tmp_path / "out/m.pkl.chunkmanifest").mkdir()
    before = contents(tmp_path / "out")
    with pytest.raises(KilnError, match="cannot split"):
        split(tmp_path, b"0123456", "chunks", 3)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("earlier", [0, 2, 12])
def test_a_file_that_is_only_named_like_a_part_is_kept(tmp_path, earlier):
    (out := tmp_path / "out").mkdir()
    if earlier:
        split(tmp_path, bytes(earlier), "parts", 1, "client")
    (out / "client.p12").write_bytes(b"key")
    before = contents(out)
    for size in (3, 20):
        with pytest.raises(KilnError, match=r"client\.p12 would be taken for one of the parts"):
            split(tmp_path, bytes(size), "parts", 1, "client")
    assert contents(out) == before
    split(tmp_path, b"abc", "chunks", 3, "client")
    assert contents(out) == {"client.p12": b"key", "client.chunk01of01": b"abc", "client.chunkmanifest": b"1"}
    (out / "client.sha256").write_text("0" * 64)
    split(tmp_path, b"abcd", "chunks", 3, "client")
    parts.join(out / "client", tmp_path / "whole")
    assert (tmp_path / "whole").read_bytes() == b"abcd" and (out / "client.sha256").exists()


def test_a_whole_replaces_none_of_its_pieces_no_pipe_and_no_link(tmp_path):
    first, _ = split(tmp_path, b"abcde", "parts", 3)
    with pytest.raises(KilnError, match="one of the pieces"):
        parts.join(tmp_path / "out/m.pkl", first)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(KilnError, match="not a plain file"):
        parts.join(tmp_path / "out/m.pkl", tmp_path / "pipe")
    (tmp_path / "link").symlink_to("served")
    parts.join(tmp_path / "out/m.pkl", tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "served").read_bytes() == b"abcde"


@pytest.mark.parametrize(
    ("scheme", "suffix", "content", "message"),
    [
        ("parts", "p00", None, "p00 is missing"),
        ("parts", "p01", None, "p01 is missing"),
        ("parts", "p02", None, "the last is missing"),
        ("parts", "p01", b"", "p01 is empty"),
        ("parts", "p01", b"xxx", "one is damaged"),
        ("parts", "p03", b"x", "left over"),
        ("parts", "sha256", None, "sha256 is missing"),
        ("parts", "sha256", b"<html>", "does not hold a sha256"),
        ("parts", "chunk01of01", b"x", "both parts and chunks"),
        ("chunks", "chunk03of03", None, "chunk03of03 is missing"),
        ("parts", "p02", b"", "p02 is empty"),
        ("chunks", "chunk02of03", b"d", "truncated"),
        ("chunks", "chunk02of03", b"", "chunk02of03 is empty"),
        ("chunks", "chunk04of04", b"x", "chunk04of04 is left over"),
        ("chunks", "chunkmanifest", None, "chunkmanifest is missing"),
        ("chunks", "chunkmanifest", b"99999999999", "does not hold a count"),
    ],
)
def test_a_faulty_set_is_named_and_replaces_nothing(tmp_path, scheme, suffix, content, message):
    split(tmp_path, b"abcdefgh", scheme, 3)
    victim = tmp_path / f"out/m.pkl.{suffix}"
    victim.unlink() if content is None else victim.write_bytes(content)
    (tmp_path / "whole").write_bytes(b"old")
    with pytest.raises(KilnError, match=message):
        parts.join(tmp_path / "out/m.pkl", tmp_path / "whole")
    assert contents(tmp_path) == {"source": b"abcdefgh", "out": False, "whole": b"old"}


def as_openpilot_chunks(path, data, count, chunk_bytes):
    """It fills a count of chunks that it guessed beforehand."""
    for number in range(count):
        piece = data[number * chunk_bytes :][:chunk_bytes]
        path.with_name(f"{path.name}.chunk{number + 1:02}of{count:02}").write_bytes(piece)
    path.with_name(f"{path.name}.chunkmanifest").write_text(str(count))


@pytest.mark.parametrize(("data", "count"), [(b"ab", 2), (b"abcdef", 3), (b"abcdefg", 6), (b"abcd", 101)])
def test_the_empty_chunks_that_openpilot_leaves_at_the_end_are_taken(tmp_path, data, count):
    as_openpilot_chunks(tmp_path / "m.pkl", data, count, 3)
    parts.join(tmp_path / "m.pkl", tmp_path / "whole")
    assert (tmp_path / "whole").read_bytes() == data


def test_chunks_that_are_all_empty_or_short_before_the_last_with_content_are_refused(tmp_path):
    as_openpilot_chunks(tmp_path / "m.pkl", b"", 4, 3)
    with pytest.raises(KilnError, match="chunk01of04 is empty"):
        parts.find(tmp_path / "m.pkl")
    as_openpilot_chunks(tmp_path / "m.pkl", b"abcdefg", 4, 3)
    (tmp_path / "m.pkl.chunk02of04").write_bytes(b"d")
    with pytest.raises(KilnError, match="truncated"):
        parts.find(tmp_path / "m.pkl")


@both_schemes
def test_an_index_saved_by_an_editor_still_reads(tmp_path, scheme):
    split(tmp_path, b"abcde", scheme, 3)
    index = tmp_path / "out" / parts.index_name("m.pkl", scheme)
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().strip().upper() + b"\r\n")
    parts.join(tmp_path / "out/m.pkl", tmp_path / "whole")
    assert (tmp_path / "whole").read_bytes() == b"abcde"


def test_a_file_that_was_never_split_has_no_parts(tmp_path):
    (tmp_path / "m.pkl.sha256").write_text("0" * 64)
    assert parts.find(tmp_path / "m.pkl") == parts.find(tmp_path / "absent/m.pkl") == []
    with pytest.raises(KilnError, match="has no parts"):
        parts.join(tmp_path / "m.pkl", tmp_path / "whole")


def test_memory_does_not_grow_with_the_file(tmp_path):
    (tmp_path / "source").write_bytes(bytes(24 << 20))
    tracemalloc.start()
    parts.split(tmp_path / "source", tmp_path, "m", "parts", 16 << 20)
    parts.join(tmp_path / "m", tmp_path / "m")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20
