"""The fetch stage and the store of downloads, against a server that misbehaves."""

import socket
import traceback
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest
import yaml

from modelkiln_runtime.errors import KilnError
from stages.fetch import local, remote
from stages.fetch.download import download, download_unpinned
from stages.fetch.mirrors import RetryPolicy
from stages.process.channel import channel
from stages.protocol.fetch import FetchLocal, FetchRemote
from stages.protocol.messages import Context, Progress, decode_event
from stages.protocol.params import File
from stages.protocol.urls import public
from tests.stages.onnx_io.test_onnx_wire import HTML_PAGE, LFS_POINTER, external, model_bytes, weights
from tests.support.http_server import Reply, serve

BLOCK = 1 << 16
MODEL, OTHER = model_bytes(weights("w", 100_000)), model_bytes(weights("w", 99_999))
SHA = sha256(MODEL).hexdigest()
OUTER, DATA = model_bytes(external("sub/w ü.bin")), bytes(range(16))
QUICK = RetryPolicy(timeout_s=5, rounds=2, backoff_s=0)
WRONG_FILES = pytest.mark.parametrize(
    ("data", "message"),
    [
        (LFS_POINTER, "is a Git LFS pointer"),
        (HTML_PAGE, "is an HTML page"),
        (b"", "is empty"),
        (MODEL[:9000], "is truncated"),
        (OTHER, f"has the wrong hash.*{sha256(OTHER).hexdigest()}.*{SHA}"),
    ],
    ids=["lfs", "html", "empty", "truncated", "other"],
)


@pytest.fixture
def server():
    with serve() as server:
        yield server


@pytest.fixture
def get(tmp_path):
    return lambda *urls, size=None, policy=QUICK: download(urls, SHA, size, tmp_path / "cache", tmp_path, policy)


@pytest.fixture
def run(tmp_path):
    def run(inputs=None, digests=None, **params):
        files = {}
        for number, (role, data) in enumerate((inputs or {}).items()):
            files[role] = File(tmp_path / f"input{number}", (digests or {}).get(role, ""))
            if data is not None:
                files[role].path.write_bytes(data)
        folder = tmp_path / f"out{len(list(tmp_path.glob('out*')))}"
        context = Context({}, tmp_path, tmp_path / "cache")
        if inputs is None:
            remote.run(FetchRemote(File(folder), **params), context)
        else:
            external = {role.removeprefix("external/"): files.pop(role) for role in inputs if "external/" in role}
            pieces = tuple(files.values())
            local.run(FetchLocal(File(folder), params["label"], params.get("sha256"), pieces, None, external), context)
        return folder

    return run


def test_a_local_file_is_copied_and_not_linked(run):
    model = run({"file": MODEL}, {"file": SHA}, label="m", sha256=SHA) / "model.onnx"
    assert (model.read_bytes(), model.lstat().st_nlink, model.is_symlink()) == (MODEL, 1, False)


def test_chunks_are_joined_and_external_data_comes_along(run):
    inputs = {"part/00": OUTER[:9], "part/01": OUTER[9:], "external/sub/w ü.bin": DATA}
    folder = run(inputs, {role: sha256(data).hexdigest() for role, data in inputs.items()}, label="m", sha256=None)
    assert [(folder / name).read_bytes() for name in ("model.onnx", "sub/w ü.bin")] == [OUTER, DATA]


@WRONG_FILES
def test_a_wrong_local_file_is_named(run, data, message):
    with pytest.raises(KilnError, match=f"staged/m.onnx {message}"):
        run({"file": data}, label="staged/m.onnx", sha256=SHA)


@pytest.mark.parametrize(("data", "message"), [(None, "not exist"), (DATA[:5], "truncated"), (LFS_POINTER, "LFS")])
def test_wrong_external_data_is_named(run, data, message):
    with pytest.raises(KilnError, match=f"ü.bin, the external data of m, .*{message}"):
        run({"file": OUTER, "external/sub/w ü.bin": data}, label="m")


def test_external_data_cannot_replace_the_model(run):
    with pytest.raises(KilnError, match="save it under another"):
        run({"file": model_bytes(external("model.onnx")), "external/model.onnx": DATA}, label="m")


def test_a_file_replaced_since_it_was_hashed_is_refused(run):
    with pytest.raises(KilnError, match="changed during the build"):
        run({"file": OTHER}, {"file": SHA}, label="m")


def test_the_entry_offered_for_unpinned_external_data_works_as_pasted(run, server):
    server.add("a/sub/w ü.bin", DATA)
    params = {"urls": [server.add("a/m.onnx", OUTER) + "?token=1"], "sha256": sha256(OUTER).hexdigest()}
    with pytest.raises(KilnError, match="not pinned") as caught:
        run(**params, external={})
    folder = run(**params, external=yaml.safe_load(str(caught.value).splitlines()[-1])["external_data"])
    assert (folder / "sub/w ü.bin").read_bytes() == DATA
    assert [request.query for request in server.seen] == ["token=1"] * 2
    with pytest.raises(KilnError, match="wrong hash"):
        run(**params, external={"sub/w ü.bin": SHA})


@WRONG_FILES
@pytest.mark.parametrize("size", [None, len(MODEL)])
def test_a_wrong_download_is_named_and_a_mirror_makes_up_for_it(get, server, data, message, size):
    with pytest.raises(KilnError, match=f"/bad {message}"):
        get(server.add("bad", data), size=size)
    assert get(server.url("absent"), server.url("bad"), server.add("good", MODEL), size=size).read_bytes() == MODEL


@pytest.mark.parametrize(
    ("replies", "starts"),
    [
        ([Reply(cut=BLOCK), Reply(status=503)], [0, 1, 1]),
        ([Reply(cut=BLOCK)] * 5, [0, 1, 2, 3, 4, 5]),
        ([Reply(cut=BLOCK, length=False)] * 2, [0, 1, 2]),
        ([Reply(cut=3 * BLOCK), Reply(cut=BLOCK, ranges=False)], [0, 3, 3]),
        ([Reply(cut=BLOCK), Reply(ranges=False)], [0, 1]),
        ([Reply(cut=BLOCK), Reply(gzip=True), Reply(gzip=True)], [0, 1, 0]),
        ([Reply(cut=BLOCK, body=OTHER)], [0, 1, 0]),
        ([Reply(cut=BLOCK), Reply(redirect="/m")], [0, 1, 1]),
    ],
)
def test_a_broken_download_resumes(get, server, replies, starts):
    assert get(server.add("m", MODEL, *replies)).read_bytes() == MODEL
    assert server.ranges() == [f"bytes={start * BLOCK}-" if start else None for start in starts]


def test_finished_bytes_survive_a_503_and_bad_mirrors_until_the_next_run(get, server):
    flaky = server.add("m", MODEL, Reply(cut=2 * BLOCK), then=Reply(status=503))
    with pytest.raises(KilnError, match=r"(?s)503.*LFS pointer.*HTML page"):
        get(flaky, server.add("lfs", LFS_POINTER), server.add("page", HTML_PAGE, then=Reply(ranges=False)))
    assert get(server.add("mirror", MODEL)).read_bytes() == MODEL
    assert server.ranges()[-1] == f"bytes={2 * BLOCK}-"


@pytest.mark.parametrize("reply", [Reply(stall=True), Reply(stall=True, cut=10)])
def test_a_silent_server_times_out(get, server, monkeypatch, reply):
    monkeypatch.setenv("MODELKILN_HTTP_TIMEOUT", "0.2")
    with pytest.raises(KilnError, match=r"timed out|stopped answering"):
        get(server.add("m", MODEL, then=reply), policy=RetryPolicy(rounds=1))
    monkeypatch.setenv("MODELKILN_HTTP_TIMEOUT", "soon")
    with pytest.raises(KilnError, match="positive number of seconds"):
        RetryPolicy()


@pytest.mark.parametrize("length", [True, False])
def test_a_download_far_larger_than_declared_is_stopped(get, server, tmp_path, length):
    with pytest.raises(KilnError, match="far larger"):
        get(server.add("m", bytes(8 << 20), then=Reply(length=length)), size=1000)
    assert sum(path.stat().st_size for path in (tmp_path / "cache/downloads").iterdir()) < 2 << 20
    assert get(server.add("m", MODEL)).read_bytes() == MODEL


def test_a_hash_is_fetched_once_and_again_only_if_damaged(get, server, tmp_path):
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(get, [server.add("m", MODEL)] * 4)) == {tmp_path / "cache/downloads" / SHA}
    assert len(server.seen) == 1
    get(server.url("absent")).write_bytes(OTHER)
    assert get(server.url("m")).read_bytes() == MODEL


def test_a_cache_that_cannot_be_written_is_passed_over(run, server, tmp_path):
    (tmp_path / "cache").write_text("permissions do not stop root, but a file in the way does")
    assert (run(urls=[server.add("m", MODEL)], sha256=SHA) / "model.onnx").read_bytes() == MODEL


def test_an_unpinned_download_is_never_spliced_and_is_stored(get, server, tmp_path):
    url = server.add("m", MODEL, Reply(cut=BLOCK, body=OTHER), Reply(cut=2 * BLOCK, length=False))
    assert download_unpinned([url], tmp_path / "cache", tmp_path, QUICK) == (SHA, len(MODEL))
    assert get(server.url("absent")).read_bytes() == MODEL


@pytest.mark.parametrize("reply", [Reply(status=403), Reply(cut=5), Reply(redirect="/m?key=SECRET"), Reply(body=OTHER)])
def test_credentials_are_sent_and_never_shown(get, server, reply):
    with pytest.raises(KilnError) as caught:
        get(
            server.add("m", MODEL, then=reply).replace("//", "//me:" + "secret".upper() + "@")
            + "?key="
            + "secret".upper()
        )
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))
    assert server.seen[0].query == "key=SECRET"
    assert "Authorization" in server.seen[0].headers


@pytest.mark.parametrize("url", ["http://u:p@h/m?a@b&c", "http://u:p/?#@h/m", "http://t@h/m#x", "http://h/m?a=b:c@d"])
def test_odd_addresses_lose_their_credentials_too(url):
    assert public(url) == "http://h/m"


def test_progress_is_reported(get, server):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        channel.connect(theirs)
        try:
            get(server.add("m", MODEL))
        finally:
            channel.connect(None)
        assert decode_event(ours.recv(BLOCK).splitlines()[-1]) == Progress(len(MODEL), len(MODEL), "bytes")
