"""HTTP requests: who they are sent as, what their failures mean, and how one extends a partly downloaded file."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from http.client import responses
from pathlib import Path
from typing import Self

import requests

from stages.onnx_io.sniffing import wrong_content
from stages.process.channel import channel
from stages.protocol.tokens import TOKENS, authorization, server_of
from stages.protocol.urls import Absent, SourceError, public

_BLOCK_BYTES = 1 << 16  # a broken connection loses the block in flight
_PASSING_STATUSES = {408, 425, 429, 500, 502, 503, 504}

# We word failures ourselves, because the library's messages quote the URL with its credentials. The first match wins.
_FAILURES: list[tuple[type[Exception] | tuple[type[Exception], ...], str, bool]] = [
    (requests.exceptions.SSLError, "failed its TLS handshake: check its certificate, or set REQUESTS_CA_BUNDLE", True),
    (requests.exceptions.ProxyError, "cannot be reached through the proxy", True),
    (requests.Timeout, "timed out (MODELKILN_HTTP_TIMEOUT sets the seconds to wait)", True),
    (requests.ConnectionError, "cannot be reached, or stopped answering", True),
    (requests.exceptions.ChunkedEncodingError, "is truncated: the connection broke", True),
    (requests.TooManyRedirects, "redirects without end", False),
    (ValueError, "is not a valid HTTP address, or redirects to one that is not", False),
    (requests.RequestException, "sent an answer that cannot be read", False),
]


class Pointer(SourceError):
    """The server sent a Git LFS pointer in place of the file."""

    def __init__(self, complaint: str, sha256: str, size: int) -> None:
        super().__init__(complaint)
        self.sha256, self.size = sha256, size

    @classmethod
    def parse(cls, start: bytes) -> Self | None:
        match = re.search(rb"\soid sha256:([0-9a-f]{64})\s+size ([1-9][0-9]{0,11})\s*\Z", start[:1024])
        complaint = wrong_content(start)
        return cls(complaint, match[1].decode(), int(match[2])) if match and complaint else None


def extend(
    url: str, partial: Path, most_bytes: int, timeout_s: float, credentials: Mapping[str, str] | None = None
) -> bool:
    """Appends what `partial` lacks. Returns whether the server stated a length, without which a cut goes unnoticed."""
    with _session(url, credentials or {}) as session:
        if have := partial.stat().st_size:
            with session.get(url, headers={"Range": f"bytes={have}-"}, timeout=timeout_s) as response:
                if response.status_code not in (206, 416):
                    return _receive(response, partial, 0, most_bytes)
                if _continues(response, have):
                    return _receive(response, partial, have, most_bytes)
        with session.get(url, timeout=timeout_s) as response:
            return _receive(response, partial, 0, most_bytes)


def read_start(url: str, timeout_s: float, headers: Mapping[str, str] | None = None, body: bytes = b"") -> bytes:
    """Returns a short response whole, or the first block of a long one. With a `body`, the request is a POST."""
    method, start = "POST" if body else "GET", b""
    with (
        _session(url, {}) as session,
        session.request(method, url, headers=dict(headers or {}), data=body, timeout=timeout_s) as response,
    ):
        _expect(response, HTTPStatus.OK)
        for block in response.iter_content(_BLOCK_BYTES):
            if len(start := start + block) >= _BLOCK_BYTES:
                break
    return start


class _Session(requests.Session):
    """Sends each request, even after a redirect, only its own server's token.

    `credentials` go only to `url`'s server.
    """

    def __init__(self, url: str, credentials: Mapping[str, str]) -> None:
        super().__init__()
        self._server, self._credentials = server_of(url), credentials
        self.headers["Accept-Encoding"], self.stream = "identity", True

    def prepare_request(self, request: requests.Request) -> requests.PreparedRequest:
        self._authorize(prepared := super().prepare_request(request))
        return prepared

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        for name in (*self._credentials, *authorization(response.url)):
            prepared_request.headers.pop(name, None)
        super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]
        self._authorize(prepared_request)

    def _authorize(self, request: requests.PreparedRequest) -> None:
        request.headers.update(authorization(url := request.url or ""))
        if server_of(url) == self._server:
            request.headers.update(self._credentials)


@contextmanager
def _session(url: str, credentials: Mapping[str, str]) -> Iterator[requests.Session]:
    try:
        with _Session(url, credentials) as session:
            yield session
    except (requests.RequestException, ValueError) as error:
        complaint, passing = next(failure[1:] for failure in _FAILURES if isinstance(error, failure[0]))
        raise SourceError(complaint, passing) from None


def _expect(response: requests.Response, wanted: int) -> None:
    if (status := response.status_code) == wanted:
        return
    complaint = f"answered {status} {responses.get(status, '')}".strip()
    if status == HTTPStatus.NOT_FOUND:
        raise Absent(complaint)
    if wait_s := _asked_wait_s(response):  # GitHub asks with a 403 too
        raise SourceError(f"{complaint}, and asks to wait {wait_s} s", True, wait_s)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        server = "/".join(public(response.url).split("/")[:3]).removeprefix("https://")
        complaint += f": if it needs a login, put a valid {server}=TOKEN in {TOKENS}, or use .netrc"
    raise SourceError(complaint, status in _PASSING_STATUSES)


def _asked_wait_s(response: requests.Response) -> int:
    """Reads Retry-After, which holds seconds or a date. A date is compared with the server's own clock."""
    text = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]*)?", text):
        return math.ceil(float(text))
    until, now = parsedate_tz(text), parsedate_tz(response.headers.get("Date", ""))
    try:
        return max(math.ceil(mktime_tz(until) - (mktime_tz(now) if now else time.time())), 0) if until else 0
    except (OverflowError, ValueError):
        return 0


def _continues(response: requests.Response, have: int) -> bool:
    """Whether this is plainly the whole rest of the file. Anything else is asked for again, from its first byte."""
    match = re.fullmatch(rf"bytes {have}-(\d+)/(\d+)", response.headers.get("Content-Range", ""))
    return (
        match is not None
        and int(match[1]) + 1 == int(match[2])
        and "html" not in response.headers.get("Content-Type", "")
        and not _is_encoded(response)
    )


def _is_encoded(response: requests.Response) -> bool:
    return response.headers.get("Content-Encoding", "identity") != "identity"


def _receive(response: requests.Response, partial: Path, position: int, most_bytes: int) -> bool:
    _expect(response, 206 if position else 200)
    length = response.headers.get("Content-Length", "")
    total = position + int(length) if length.isdecimal() and not _is_encoded(response) else None
    with partial.open("ab") as file:
        for block in response.iter_content(_BLOCK_BYTES):
            if not position and (complaint := wrong_content(block)):
                raise Pointer.parse(block) or SourceError(complaint)
            if max(total or 0, position + len(block)) > most_bytes:
                raise SourceError(f"is far larger than expected: over {most_bytes} bytes. Check the address and `size`")
            # A server that ignores Range repeats what we have. Skipping it keeps our bytes if this try breaks too.
            file.write(block[file.tell() - position :])
            position += len(block)
            channel.progress(position, total, "bytes")
    if total is not None and position < total:
        raise SourceError("is truncated: the connection broke", passing=True)
    return total is not None
