"""One HTTP request, which extends a partly downloaded file."""

import re
from http.client import responses
from pathlib import Path

import requests

from stages.onnx_io.sniffing import wrong_content
from stages.process.channel import channel
from stages.protocol.urls import SourceError

_BLOCK_BYTES = 1 << 16  # a broken connection loses the block in flight
_PASSING_STATUSES = {408, 425, 429, 500, 502, 503, 504}

# The library's own messages quote the address, credentials and all. The first match wins.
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


def extend(url: str, partial: Path, most_bytes: int, timeout_s: float) -> bool:
    """Appends what `partial` lacks. Returns whether the server stated a length, without which a cut goes unnoticed."""
    have = partial.stat().st_size
    try:
        if have:
            with _get(url, timeout_s, {"Range": f"bytes={have}-"}) as response:
                if response.status_code not in (206, 416):
                    return _receive(response, partial, 0, most_bytes)
                if _continues(response, have):
                    return _receive(response, partial, have, most_bytes)
        with _get(url, timeout_s, {}) as response:
            return _receive(response, partial, 0, most_bytes)
    except (requests.RequestException, ValueError) as error:
        complaint, passing = next(failure[1:] for failure in _FAILURES if isinstance(error, failure[0]))
        raise SourceError(complaint, passing) from None


def _get(url: str, timeout_s: float, headers: dict[str, str]) -> requests.Response:
    return requests.get(url, headers={"Accept-Encoding": "identity", **headers}, stream=True, timeout=timeout_s)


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
    if (status := response.status_code) != (206 if position else 200):
        raise SourceError(f"answered {status} {responses.get(status, '')}".strip(), status in _PASSING_STATUSES)
    length = response.headers.get("Content-Length", "")
    total = position + int(length) if length.isdecimal() and not _is_encoded(response) else None
    with partial.open("ab") as file:
        for block in response.iter_content(_BLOCK_BYTES):
            if not position and (complaint := wrong_content(block)):
                raise SourceError(complaint)
            if max(total or 0, position + len(block)) > most_bytes:
                raise SourceError(f"is far larger than expected: over {most_bytes} bytes. Check the address and `size`")
            # A server that ignores Range repeats what we have. Skipping it keeps our bytes if this try breaks too.
            file.write(block[file.tell() - position :])
            position += len(block)
            channel.progress(position, total, "bytes")
    if total is not None and position < total:
        raise SourceError("is truncated: the connection broke", passing=True)
    return total is not None
