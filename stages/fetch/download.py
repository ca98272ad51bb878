"""The store of downloads: each file is fetched once, from whichever mirror works, and kept under its sha256."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import file_sha256, locked
from stages.fetch.mirrors import RetryPolicy, try_mirrors
from stages.onnx_io.onnx_wire import TruncatedError, external_locations
from stages.onnx_io.sniffing import HEAD_BYTES, wrong_content
from stages.process.channel import channel
from stages.protocol.urls import SourceError

MOST_BYTES = 16 << 30
_SLACK_BYTES = 1 << 20


def download(
    urls: Sequence[str], sha256: str, size: int | None, cache: Path, scratch: Path, policy: RetryPolicy | None = None
) -> Path:
    """Returns the path of the verified file with this hash: in the cache or, if that is not writable, in `scratch`."""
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
                _fill(urls, partial, policy, lambda url: _complete(url, partial, sha256, size, policy))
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
        _fill(urls, partial, policy, afresh)
        sha256, size = file_sha256(partial), partial.stat().st_size
        partial.replace(store / sha256)
    return sha256, size


def _extend(url: str, partial: Path, most_bytes: int, timeout_s: float, sha256: str | None = None) -> bool:
    """Downloads the rest of `partial`.

    A Git LFS pointer is followed, unless it names another hash than the pinned one.
    """
    from stages.fetch import lfs, transfer  # importing requests is slow

    try:
        return transfer.extend(url, partial, most_bytes, timeout_s)
    except transfer.Pointer as raised:
        if sha256 not in (None, raised.sha256):
            raise
        pointer = raised
    link = lfs.locate(url, pointer, timeout_s)
    sized = transfer.extend(link.href, partial, most_bytes, timeout_s, link.header)
    if not sha256 and file_sha256(partial) != pointer.sha256:
        raise SourceError("is a Git LFS pointer, and its store sent other bytes than it names", passing=not sized)
    return sized


def _writable_store(cache: Path, scratch: Path) -> Path:
    store = cache / "downloads"
    try:
        store.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=store).close()
    except OSError as error:
        channel.note(f"cannot write to {store} ({error.strerror}), so this download will not be kept")
        return scratch
    return store


def _fill(urls: Sequence[str], partial: Path, policy: RetryPolicy, attempt: Callable[[str], None]) -> None:
    try_mirrors(urls, policy, attempt, lambda: partial.stat().st_size)


def _complete(url: str, partial: Path, sha256: str, size: int | None, policy: RetryPolicy) -> None:
    """Completes `partial` and checks its hash. After an error, it holds only bytes that are worth resuming from."""
    had = partial.stat().st_size
    most_bytes = min(2 * size + _SLACK_BYTES, MOST_BYTES) if size else MOST_BYTES
    sized = _extend(url, partial, most_bytes, policy.timeout_s, sha256)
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
    """Describes a wrong hash, in words that follow the file's name."""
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
