"""The two ends of a connection, over a pair of sockets."""

import hashlib
import random
import shutil
import socket
import threading

import pytest

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.manifest import Blob
from pipeline.ssh import transfer, wire
from pipeline.ssh.folder import DeviceFolder
from pipeline.ssh.wire import FileList, FilesWanted, LinkDropped, Open, Wire

CONTENT = bytes(range(256)) * 4096
BLOB = Blob(len(CONTENT), hashlib.sha256(CONTENT).hexdigest())


@pytest.fixture
def ends():
    """Neither has been started."""
    sockets = socket.socketpair()
    yield [Wire(each, each, lambda: None) for each in sockets]
    for each in sockets:
        each.shutdown(socket.SHUT_RDWR)


def receive(ends, blobs, *contents):
    """The other end answers each request with the next of `contents`. Returns the offsets that it was asked for."""
    offsets = []

    def serve():
        for content in contents:
            lacking, _ = ends[1].expect(FilesWanted)
            offsets.append(lacking.offsets[BLOB.sha256])
            transfer.send(ends[1], lacking, {BLOB.sha256: content}, lambda done, total: None)

    for end in ends:
        end.start()
    threading.Thread(target=serve, daemon=True).start()
    blobs.receive(ends[0], blobs.lacking([BLOB]))
    return offsets


def test_a_file_that_arrives_with_another_hash_is_not_kept(ends, tmp_path):
    with pytest.raises(KilnError, match="arrived with another hash"):
        receive(ends, transfer.BlobStore(str(tmp_path)), CONTENT[::-1], CONTENT[:-1])
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("start", "offsets"), [(CONTENT[:1000], [1000]), (bytes(1000), [1000, 0])], ids=["sound", "not"]
)
def test_a_transfer_goes_on_from_a_sound_start_only(ends, tmp_path, start, offsets):
    (tmp_path / f"{BLOB.sha256}.partial").write_bytes(start)
    assert receive(ends, transfer.BlobStore(str(tmp_path)), *[CONTENT] * len(offsets)) == offsets
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [CONTENT]


@pytest.mark.parametrize(("start", "is_damaged"), [(0, False), (2, False), (1_500_000, False), (0, True)])
def test_weights_that_the_other_end_has_stay_behind(ends, tmp_path, start, is_damaged):
    weights = {name: random.Random(name).randbytes(1_100_000) for name in "ab"}
    whole = b"head" + weights["b"] + b"middle" + weights["a"] + b"tail"
    blob = Blob(len(whole), hashlib.sha256(whole).hexdigest())
    ours = {f"our {name}": each[::-1] if is_damaged else each for name, each in weights.items()}
    for name, content in (
        weights | ours | {blob.sha256 + ".theirs": whole, blob.sha256 + ".partial": whole[:start]}
    ).items():
        (tmp_path / name).write_bytes(content)
    sources = {name: f"{tmp_path}/{name}" for name in weights} | {blob.sha256: f"{tmp_path}/{blob.sha256}.theirs"}

    def serve():
        for _ in range(1 + is_damaged):
            transfer.send(ends[1], ends[1].expect(FilesWanted)[0], sources, lambda done, total: None)

    for end in ends:
        end.start()
    threading.Thread(target=serve, daemon=True).start()
    blobs, known = transfer.BlobStore(str(tmp_path)), {name: f"{tmp_path}/our {name}" for name in weights}
    blobs.receive(ends[0], blobs.lacking([blob]), known=known)
    assert (tmp_path / blob.sha256).read_bytes() == whole
    assert (ends[0].bytes_received > 2000) == is_damaged


@pytest.mark.parametrize("name", ["../outside", "0/../../outside", "{}/outside"])
def test_the_other_end_cannot_name_a_file_outside_the_job(tmp_path, name):
    (tmp_path / BLOB.sha256).write_bytes(CONTENT)
    listing = FileList({name.format(tmp_path): BLOB})
    with pytest.raises(KilnError, match="outside its job"):
        transfer.BlobStore(str(tmp_path)).lay_out(listing, f"{tmp_path}/job", shutil.copyfile)
    assert not (tmp_path / "outside").exists()


def test_silence_counts_as_a_dropped_link(ends, monkeypatch):
    monkeypatch.setattr(wire, "SILENCE_S", 0.05)
    ends[0].start()
    with pytest.raises(LinkDropped):
        ends[0].receive()


def test_making_room_on_a_device_removes_nothing_that_a_user_put_there(tmp_path):
    (folder := DeviceFolder(Open("car", str(tmp_path), 0))).claim()
    theirs = {".modelkiln", "notes", "files/mine.onnx", "cache/rlog", "results/drive.json", "packages/mine/a.py"}
    ours = {f"{name}/{BLOB.sha256}" for name in ("files", "results", "cache/kernels")} | {"home/python/a.pyc"}
    for name in {*theirs, *ours, f"packages/{BLOB.sha256}/a.py"} - {".modelkiln"}:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    folder.clear([])
    folder.make_room(0, [])
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()} == theirs
