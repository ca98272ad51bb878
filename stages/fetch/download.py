"""The store of downloads: each file is fetched once, from whichever mirror works, and kept under its sha256."""

import math
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import file_sha256, locked
from stages.onnx_io.onnx_wire import TruncatedError, external_locations
from stages.onnx_io.sniffing import HEAD_BYTES, wrong_content
from stages.process.channel import channel
from stages.protocol.urls import SourceError, public

MOST_BYTES = 16 << 30
_SLACK_BYTES = 1 << 20


def _timeout_from_environment() -> float:
    text = os.environ.get("MODELKILN_HTTP_TIMEOUT") or "30"
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise KilnError(f"MODELKILN_HTTP_TIMEOUT is {text!r}: give a positive number of seconds")


@dataclass(frozen=True)
class RetryPolicy:
    timeout_s: float = field(default_factory=_timeout_from_environment)  # of silence, not of the whole download
    rounds: int = 4  # through all the mirrors; one that gains bytes starts the count again
    backoff_s: float = 0.5  # doubles each round


def download(
    urls: Sequence[str], sha256: str, size: int | None, cache: Path, scratch: Path, policy: RetryPolicy | None = None
) -> Path:
    """The verified file with this hash: in the cache or, where that cannot be written, in `scratch`."""
    if _has_digest(stored := cache / "downloads" / sha256, sha256):
        with suppress(OSError):
            os.utime(stored)  # eviction goes by this time
        return stored
    stored = _writable_store(cache, scratch) / sha256
    partial, policy = stored.with_suffix(".partial"), policy or RetryPolicy()
    with locked(stored.with_suffix(".lock")):
        if _has_digest(stored, sha256):  # another build fetched it while we waited
            return stored
        partial.touch()
        try:
            if not _has_digest(partial, sha256):
                _try_mirrors(urls, partial, policy, lambda url: _complete(url, partial, sha256, size, policy))
            partial.replace(stored)
        finally:
            if partial.exists() and not partial.stat().st_size:
                partial.unlink()
    return stored


def download_unpinned(
    urls: Sequence[str], cache: Path, scratch: Path, policy: RetryPolicy | None = None
) -> tuple[str, int]:
    """Stores whatever the first working address holds, where `download` will find it. Returns its sha256 and size."""
    policy, store = policy or RetryPolicy(), _writable_store(cache, scratch)

    def afresh(url: str) -> None:
        partial.write_bytes(b"")  # with no hash to check, resuming could splice two versions of the file
        sized = _extend(url, partial, MOST_BYTES, policy.timeout_s)
        if not partial.stat().st_size:
            raise SourceError("is empty")
        if not sized and _is_truncated_model(partial):
            raise SourceError("is truncated", passing=True)

    with tempfile.TemporaryDirectory(dir=store, prefix=".unpinned-") as temporary:
        (partial := Path(temporary, "partial")).touch()
        _try_mirrors(urls, partial, policy, afresh)
        sha256, size = file_sha256(partial), partial.stat().st_size
        partial.replace(store / sha256)
    return sha256, size


def _extend(url: str, partial: Path, most_bytes: int, timeout_s: float) -> bool:
    from stages.fetch.transfer import extend  # and with it requests

    return extend(url, partial, most_bytes, timeout_s)


def _writable_store(cache: Path, scratch: Path) -> Path:
    store = cache / "downloads"
    try:
        store.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=store).close()
    except OSError as error:
        channel.note(f"cannot write to {store} ({error.strerror}), so this download will not be kept")
        return scratch
    return store


def _try_mirrors(urls: Sequence[str], partial: Path, policy: RetryPolicy, attempt: Callable[[str], None]) -> None:
    complaints: dict[str, str] = {}
    hopeful, furthest, idle_rounds = list(urls), partial.stat().st_size, 0
    while hopeful and idle_rounds < policy.rounds:
        if complaints:
            time.sleep(policy.backoff_s * 2 ** max(idle_rounds - 1, 0))
        idle_rounds += 1
        for url in list(hopeful):
            try:
                return attempt(url)
            except SourceError as error:
                complaint = f"{public(url)} {error}"
                if not error.passing:
                    hopeful.remove(url)
                if hopeful and complaints.get(url) != complaint:
                    channel.note(f"{complaint}; still trying")
                complaints[url] = complaint
            if partial.stat().st_size > furthest:
                furthest, idle_rounds = partial.stat().st_size, 0
    raise KilnError("cannot download: " + "\n  and ".join(complaints.values()))


def _complete(url: str, partial: Path, sha256: str, size: int | None, policy: RetryPolicy) -> None:
    """Leaves the right bytes in `partial`, or raises and leaves only what may be their beginning."""
    had = partial.stat().st_size
    most_bytes = min(2 * size + _SLACK_BYTES, MOST_BYTES) if size else MOST_BYTES
    sized = _extend(url, partial, most_bytes, policy.timeout_s)
    if (digest := file_sha256(partial)) == sha256:
        return
    have = partial.stat().st_size
    truncated = (size is None or have < size) and _is_truncated_model(partial)
    if not sized and have > had and (truncated or have < (size or 0)):
        raise SourceError(f"is truncated: the connection closed after {have} bytes", passing=True)
    if had:  # the fault may lie in the earlier bytes, so judge this source on its own
        partial.write_bytes(b"")
        _complete(url, partial, sha256, size, policy)
        return
    if truncated:
        raise SourceError(f"is truncated: the server has only {have}{f' of {size}' if size else ''} bytes")
    with partial.open("r+b") as file:
        complaint = wrong_content(file.read(HEAD_BYTES))
        file.truncate(0)
    raise SourceError(complaint or wrong_hash(digest, sha256, have))


def wrong_hash(found: str, pinned: str, size: int) -> str:
    """Worded to follow the file's name."""
    return (
        f"has the wrong hash: its {size} bytes have sha256 {found}, but {pinned} is pinned. "
        "If the file was meant to change, update the registry"
    )


def _is_truncated_model(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            external_locations(file)
    except KilnError as error:
        return isinstance(error, TruncatedError)
    return False


def _has_digest(path: Path, sha256: str) -> bool:
    try:
        return file_sha256(path) == sha256
    except OSError:
        return False
