"""What the remote cache accepts, how long it waits, and how it is set up, without a build."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import file_sha256, seal
from pipeline.cache import settings
from pipeline.cache.local import FORMAT_VERSION, CacheEntry
from pipeline.cache.remote import Pushes, RemoteCache
from pipeline.cache.timeouts import Timeouts, Unusable
from pipeline.registry.load import load
from tests.support.http_server import Reply, serve
from tests.support.sharing import files_in, ftp_server

KEY = "a" * 64


class Reader:
    """A RemoteCache in this process, and one step to push and restore."""

    def __init__(self, folder, url=None, key=None, timeout_s=60, content=b"machine code"):
        self.folder, self.warnings = folder, []
        self.cache = RemoteCache(
            settings.Settings(url or str(folder / "remote"), True, key, timeout_s), self.warnings.append
        )
        (source := folder / f"source-{len(content)}").write_bytes(content)
        self.outputs = {"artifact": str(source)}
        self.entry = CacheEntry(FORMAT_VERSION, KEY, {"artifact": file_sha256(source)}, 1.0)

    def push(self):
        self.cache.push(self.entry, self.outputs)

    def restore(self, key=KEY):
        return self.cache.restore(key, {"artifact": str(self.folder / "restored")})


@pytest.mark.parametrize(
    ("writer", "reader", "is_accepted"),
    [(None, None, True), (b"k", None, True), (b"k", b"k", True), (None, b"k", False), (b"other", b"k", False)],
)
def test_a_reader_with_a_key_accepts_only_what_that_key_signed(tmp_path, writer, reader, is_accepted):
    Reader(tmp_path, key=writer).push()
    assert bool(Reader(tmp_path, key=reader).restore()) == is_accepted == (tmp_path / "restored").exists()


def test_a_signed_entry_is_worthless_under_another_name_or_cut_short(tmp_path):
    (reader := Reader(tmp_path, key=b"k")).push()
    record = (path := tmp_path / "remote/v1/steps" / KEY).read_bytes()
    path.with_name("b" * 64).write_bytes(record)
    assert reader.restore("b" * 64) is None
    for length in range(0, len(record), 7):
        path.write_bytes(record[:length])
        assert reader.restore() is None


@pytest.mark.parametrize("name", ["artifact/../escaped", "artifact//escaped", "other"])
def test_an_entry_cannot_write_outside_its_outputs(tmp_path, name):
    (reader := Reader(tmp_path)).push()
    entry = CacheEntry(FORMAT_VERSION, KEY, {"artifact": "folder", name: reader.entry.outputs["artifact"]}, 1.0)
    (tmp_path / "remote/v1/steps" / KEY).write_bytes(seal(f"steps/{KEY}", entry.encode(), None))
    assert reader.restore() is None and "damaged" in reader.warnings[0]
    assert not list(tmp_path.rglob("escaped"))


def test_an_interrupted_upload_is_no_entry_and_spoils_no_blob(tmp_path, monkeypatch):
    def cut_short(source, destination):
        with open(destination, "wb") as file:
            file.write(b"mach")
        raise ConnectionResetError

    def push_half():
        with monkeypatch.context() as patch, pytest.raises(Unusable):
            patch.setattr(shutil, "copyfile", cut_short)
            Reader(tmp_path).push()

    push_half()
    assert not files_in(tmp_path / "remote")
    Reader(tmp_path).push()
    push_half()
    assert Reader(tmp_path).restore()


def test_writers_of_one_key_leave_an_entry_that_is_one_of_theirs(tmp_path):
    writers = [Reader(tmp_path, content=b"x" * (100_000 + index)) for index in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(Reader.push, writers))
    assert Reader(tmp_path).restore() in [writer.entry for writer in writers]


@pytest.mark.parametrize(("reply", "reason"), [(Reply(status=403), "403"), (Reply(stall=True), "gave up after")])
def test_a_failing_cache_is_named_without_its_credentials(tmp_path, reply, reason):
    with serve() as server:
        server.add(f"v1/steps/{KEY}", b"", then=reply)
        url = server.url("").replace("//", "//me:s3cr3t@") + "?token=s3cr3t"
        reader = Reader(tmp_path, url, timeout_s=3 if reply.stall else 60)
        assert reader.restore() is None and reader.restore() is None
        with pytest.raises(Unusable, match="read-only"):
            reader.push()
    assert len(server.seen) == 1 and reason in reader.warnings[0] and "s3cr3t" not in str(reader.warnings)


def push_if_lacking(reader):
    pushes = Pushes(reader.cache, reader.folder)
    pushes.add([reader.entry], reader.outputs, is_new=False)
    assert pushes.finish() is None


@pytest.mark.parametrize("harm", [Path.unlink, lambda blob: blob.write_bytes(b"cut")], ids=["expired", "short"])
def test_pushing_a_fresh_step_mends_its_blobs(tmp_path, harm):
    Reader(tmp_path).push()
    (blob,) = (tmp_path / "remote/v1/blobs").iterdir()
    harm(blob)
    assert (reader := Reader(tmp_path)).restore() is None
    assert bool(reader.warnings) == blob.exists()
    push_if_lacking(Reader(tmp_path))
    assert Reader(tmp_path).restore()


def test_another_machines_entry_stays_for_as_long_as_its_blobs_do(tmp_path):
    (theirs := Reader(tmp_path, content=b"other times")).push()
    push_if_lacking(Reader(tmp_path))
    assert Reader(tmp_path).restore() == theirs.entry
    shutil.rmtree(tmp_path / "remote/v1/blobs")
    push_if_lacking(ours := Reader(tmp_path))
    assert Reader(tmp_path).restore() == ours.entry


def test_an_ftp_cache_takes_pushes_side_by_side_and_outlives_its_connections(tmp_path):
    with ftp_server(tmp_path / "served") as (url, drop_connections):
        writer = Reader(tmp_path, f"{url}/new/cache")
        assert writer.restore() is None
        drop_connections()
        pushes, contents = Pushes(writer.cache, tmp_path), [b"x" * size for size in (0, 1, 2, 3, 4, 300_000)]
        steps = [Reader(tmp_path, content=content) for content in contents]
        for index, step in enumerate(steps):
            entry = CacheEntry(FORMAT_VERSION, str(index) * 64, step.entry.outputs, 1.0)
            pushes.add([entry], step.outputs, is_new=False)
        assert pushes.finish() is None
        (tmp_path / "served/new/cache/v1/blobs" / steps[1].entry.outputs["artifact"]).unlink()
        reader = Reader(tmp_path, f"{url}/new/cache")
        for index, content in enumerate(contents):
            assert bool(reader.restore(str(index) * 64)) == (index != 1)
            assert index == 1 or (tmp_path / "restored").read_bytes() == content
        assert writer.warnings == reader.warnings == [] and not list(tmp_path.rglob("*.tmp"))
        assert writer.cache.files.size("v1/blobs/absent") is writer.cache.files.size("no/such/folder") is None
        assert (stranger := Reader(tmp_path, url.replace("s3cr3t", "wr0ng"))).restore() is None
        assert "FTP status 530" in stranger.warnings[0] and "wr0ng" not in stranger.warnings[0]


@pytest.mark.parametrize("has_netrc", [False, True])
def test_a_token_reaches_the_cache_and_not_the_server_that_it_redirects_to(tmp_path, monkeypatch, has_netrc):
    Reader(tmp_path).push()
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password other\n" * has_netrc)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with serve() as server, serve() as other:
        for name, content in files_in(tmp_path / "remote").items():
            server.add(name, b"", then=Reply(redirect=other.add(name, content), needs="Bearer s3cr3t"))
        monkeypatch.setenv("MODELKILN_TOKENS", f"127.0.0.1:{server.server_port}=s3cr3t")
        assert (reader := Reader(tmp_path, server.url(""))).restore(), reader.warnings
    assert other.seen and "s3cr3t" not in str([request.headers for request in other.seen])


def test_a_download_that_stalls_is_given_up(tmp_path):
    Reader(tmp_path).push()
    with serve() as server:
        for name, content in files_in(tmp_path / "remote").items():
            server.add(name, content, then=Reply(cut=4, stall=True) if "blobs" in name else None)
        reader = Reader(tmp_path, server.url(""), timeout_s=1)
        assert reader.restore() is None
    assert "too slow" in reader.warnings[0] and not (tmp_path / "restored").exists()


def test_a_cache_that_answers_each_request_just_in_time_is_given_up():
    timeouts = Timeouts(0.5)
    with pytest.raises(Unusable, match="too slow"):
        for _ in range(20):
            timeouts.ask(lambda: time.sleep(0.15))


def test_a_transfer_that_keeps_moving_may_outlast_the_timeout():
    done, checks = threading.Event(), []

    def is_moving():
        checks.append(len(checks) < 3 or done.set())
        return True

    assert Timeouts(0.01).wait(done.wait, is_moving) and len(checks) > 3


@pytest.mark.parametrize(
    "cache",
    [
        "cache: https://me:s3cr3t@127.0.0.1/x",
        f"cache: https://me:s3cr3t{'0' * 99}@127.0.0.1/x",
        "cache: {remote:https://me:s3cr3t@127.0.0.1/x}",
        "cache: {https://me:s3cr3t@127.0.0.1/x, https://me:s3cr3t@127.0.0.1/x}",
        "cache: {push: 'https://127.0.0.1/x?token=s3cr3t'}",
        "cache: {remote: 'me:s3cr3t@127.0.0.1/x'}",
    ],
)
def test_a_mistyped_remote_is_refused_without_its_credentials(kiln, cache):
    kiln.write("models.yaml", f"version: 1\n{cache}\n")
    with pytest.raises(KilnError) as refusal:
        settings.read(load(kiln.folder))
    assert "s3cr3t" not in str(refusal.value)


@pytest.mark.slow
def test_the_environment_overrides_the_registry(kiln, monkeypatch):
    registry = load(kiln.registry({}, cache={"remote": "shared", "push": True}).folder)
    assert settings.read(registry).url == str(kiln.folder / "shared") and settings.read(registry).push
    monkeypatch.setenv("MODELKILN_REMOTE", "")
    assert settings.read(registry) is None
    for name, value in {"REMOTE": "s3://bucket/x\n", "PUSH": "false", "SIGNING_KEY": "key\n"}.items():
        monkeypatch.setenv(f"MODELKILN_{name}", value)
    assert settings.read(registry) == settings.Settings("s3://bucket/x", False, b"key", 10)


@pytest.mark.parametrize(("name", "value"), [("SIGNING_KEY", ""), ("PUSH", "perhaps"), ("REMOTE_TIMEOUT", "0")])
def test_a_bad_variable_is_named(kiln, monkeypatch, name, value):
    monkeypatch.setenv(f"MODELKILN_{name}", value)
    with pytest.raises(KilnError, match=name):
        settings.read(load(kiln.registry({}, cache={"remote": "shared"}).folder))
