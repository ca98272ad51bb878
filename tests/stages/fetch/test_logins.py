"""Servers that want more than a GET: patience, a token, or a Git LFS store's own protocol."""

import json
import traceback
from hashlib import sha256
from types import SimpleNamespace

import pytest

from modelkiln_runtime.errors import KilnError
from stages.fetch.download import download, download_unpinned
from stages.fetch.mirrors import RetryPolicy
from stages.protocol.tokens import TOKENS, authorization
from tests.stages.onnx_io.test_onnx_wire import model_bytes, weights
from tests.support.http_server import Reply, serve
from tests.support.sharing import files_in
from tests.support.small_onnx import write_dense

MODEL = model_bytes(weights("w", 100_000))
SHA = sha256(MODEL).hexdigest()
NOON = {"Date": "Sat, 01 Jan 2000 12:00:00 GMT"}


def pointer_to(data):
    lines = (
        "version https://git-lfs.github.com/spec/v1",
        f"oid sha256:{sha256(data).hexdigest()}",
        f"size {len(data)}",
    )
    return "".join(f"{line}\n" for line in lines).encode()


def add_store(server, folder, data, href=None, **link):
    """A Git LFS store that holds one file."""
    actions = {"download": {"href": href or server.add(f"{folder}/file", data), **link}}
    server.add(f"{folder}/objects/batch", json.dumps({"objects": [{"size": len(data), "actions": actions}]}).encode())


def logins(server):
    return [request.headers.get("Authorization") for request in server.seen]


@pytest.fixture
def server():
    with serve() as server:
        yield server


@pytest.fixture
def other():
    with serve() as server:
        yield server


@pytest.fixture
def get(tmp_path):
    return lambda *urls: download(urls, SHA, len(MODEL), tmp_path / "cache", tmp_path, RetryPolicy()).read_bytes()


@pytest.fixture
def clock(monkeypatch):
    """The seconds that a download has slept, which here pass at once."""
    slept = [0.0]
    monkeypatch.setattr("stages.fetch.mirrors.time", SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept)))
    return lambda: sum(slept)


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "9"}, 9),
        (503, {"Retry-After": "Sat, 01 Jan 2000 12:01:30 GMT", **NOON}, 90),
        (403, {"Retry-After": "60"}, 60),
        (429, {"Retry-After": "Sat, 01 Jan 2000 11:00:00 GMT", **NOON}, 0.5),
        (429, {"Retry-After": "Sat, 01 Jan 99999 11:00:00 GMT"}, 0.5),
        (429, {"Retry-After": "soon"}, 0.5),
    ],
)
def test_a_download_waits_as_long_as_it_is_asked_to(get, server, clock, status, headers, seconds):
    assert get(server.add("m", MODEL, Reply(status=status, headers=headers))) == MODEL
    assert clock() == seconds


def test_a_wait_holds_for_the_whole_server_and_another_is_tried_meanwhile(get, server, other, clock):
    busy = server.add("m", MODEL, Reply(status=429, headers={"Retry-After": "9"}))
    assert get(busy, server.add("copy", MODEL), other.add("m", MODEL)) == MODEL
    assert (len(server.seen), clock()) == (1, 0)


def test_a_wait_is_seen_through_though_another_mirror_gives_out_first(get, server, other, clock):
    busy = server.add("m", MODEL, Reply(status=429, headers={"Retry-After": "9"}))
    assert get(busy, other.add("m", MODEL, then=Reply(status=500))) == MODEL
    assert clock() == 9


@pytest.mark.parametrize(("asked", "waited"), [(86400, 0), (9, 27)])
def test_a_server_that_asks_too_much_is_given_up_and_quoted(get, server, clock, asked, waited):
    reply = Reply(status=429, headers={"Retry-After": str(asked)})
    with pytest.raises(KilnError, match=f"429 Too Many Requests, and asks to wait {asked} s"):
        get(*(server.add(name, MODEL, then=reply) for name in "abc"))
    assert clock() == waited


@pytest.mark.parametrize(
    ("entry", "url", "is_sent"),
    [
        ("example.org", "https://EXAMPLE.org:443/m", True),
        ("https://example.org/", "https://example.org/m", True),
        ("http://example.org", "http://example.org/m", True),
        ("[::1]:81", "http://[::1]:81/m", True),
        ("example.org", "http://example.org/m", False),
        ("example.org", "https://example.org:8443/m", False),
        ("example.org", "https://cdn.example.org/m", False),
        ("example.org", "https://example.org@example.net/m", False),
        ("example.org", "https://example.org\\@example.net/m", False),
    ],
)
def test_a_token_is_for_one_scheme_host_and_port(monkeypatch, entry, url, is_sent):
    monkeypatch.setenv(TOKENS, f"unset.example=, {entry}=dG9rZW4=\r\nanother.example=x")
    assert authorization(url) == ({"Authorization": "Bearer dG9rZW4="} if is_sent else {})


@pytest.mark.parametrize("text", ["s3cr3t", "example.org: s3cr3t", "example.org=s3cr3t\u2019"])
def test_a_mistyped_token_is_refused_unquoted(get, server, monkeypatch, text):
    monkeypatch.setenv(TOKENS, text)
    with pytest.raises(KilnError, match="list of HOST=TOKEN") as caught:
        get(server.add("m", MODEL))
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value))


def test_each_hop_of_a_redirect_gets_its_own_token_or_none(get, server, other, monkeypatch):
    with serve() as stranger:
        last = stranger.add("m", b"", then=Reply(redirect=server.add("back", MODEL, Reply(cut=1 << 16))))
        first = server.add("m", b"", then=Reply(redirect=other.add("m", b"", then=Reply(redirect=last))))
        monkeypatch.setenv(TOKENS, f"127.0.0.1:{server.server_port}=one 127.0.0.1:{other.server_port}=two")
        assert get(first) == MODEL
    assert (logins(server), logins(other), logins(stranger)) == (["Bearer one"] * 4, ["Bearer two"] * 2, [None] * 2)


def test_a_token_gets_a_model_added_and_released_and_is_written_nowhere(kiln, server, other, tmp_path):
    write_dense(tmp_path / "m.onnx")
    stored = other.add("m", (tmp_path / "m.onnx").read_bytes())
    url = server.add("m.onnx", b"", then=Reply(redirect=stored, needs="Bearer s3cr3t"))
    refusal = (
        kiln.registry({}).fail("add", "m", "--url", url, MODELKILN_TOKENS=f"{server.url('')}=s3cr3t-expired").output
    )
    assert f"127.0.0.1:{server.server_port}=TOKEN in {TOKENS}" in refusal
    kiln.env[TOKENS] = f"127.0.0.1:{server.server_port}=s3cr3t"
    said = kiln.run("add", "m", "--url", url, MODELKILN_CACHE=str(tmp_path / "own")).output + kiln.run().output
    assert set(logins(other)) == {None}
    assert "s3cr3t" not in refusal + said + str(files_in(kiln.folder)) + str(files_in(tmp_path / "own"))


def test_a_pointer_is_followed_to_the_store_in_lfsconfig_whose_login_goes_no_further(get, server, other):
    server.add("you/fork/raw/v1/.lfsconfig", f'[lfs]\n  pushurl = ssh://x\n  url = "{other.url("lfs")}"\n'.encode())
    signed = other.add("signed", b"", then=Reply(redirect=server.add("cdn", MODEL), needs="Basic once"))
    add_store(other, "lfs", MODEL, signed, header={"Authorization": "Basic once", "X-Key": "once"})
    assert get(server.add("you/fork/raw/v1/models/m.onnx", pointer_to(MODEL))) == MODEL
    assert json.loads(other.seen[0].body) == {"operation": "download", "objects": [{"oid": SHA, "size": len(MODEL)}]}
    assert "once" not in str([request.headers for request in server.seen])


def test_an_unpinned_pointer_leads_to_the_repositorys_own_store_and_vouches_for_what_comes(server, tmp_path):
    url = server.add("you/fork/-/raw/v1/m.onnx", pointer_to(MODEL).replace(b"\n", b"\r\n"))
    for content, complaint in ((None, r"fork\.git/info/lfs answered 404"), (MODEL[::-1], "sent other bytes")):
        if content:
            add_store(server, "you/fork.git/info/lfs", content)
        with pytest.raises(KilnError, match=f"is a Git LFS pointer.*{complaint}"):
            download_unpinned([url], tmp_path, tmp_path)
    add_store(server, "you/fork.git/info/lfs", MODEL)
    assert download_unpinned([url], tmp_path, tmp_path) == (SHA, len(MODEL))


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [(b'{"objects": [{"error": {"code": 404}}]}', "does not have the file"), (b"<html>", "cannot be read")],
)
def test_a_store_that_fails_is_named(get, server, answer, complaint):
    server.add("r.git/info/lfs/objects/batch", answer)
    with pytest.raises(KilnError, match=rf"its store \S+/r.git/info/lfs .*{complaint}"):
        get(server.add("r/raw/v1/m.onnx", pointer_to(MODEL)))
