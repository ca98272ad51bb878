"""Files in the remote cache, over fsspec. Nothing here waits long, and no error that leaves here holds credentials."""

import contextlib
import ftplib
import hashlib
import os
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import remove, sync
from pipeline.cache.settings import Settings
from pipeline.cache.timeouts import Timeouts, Unusable
from stages.protocol.extras import install_hint
from stages.protocol.tokens import authorization

T = TypeVar("T")
_LEAST_BYTES = 1 << 20  # a transfer must move this much in each timeout
_HTTP = ("http", "https")
_EXTRAS = {"s3": "s3", **dict.fromkeys(_HTTP, "http")}


async def _with_token(request: Any, send: Callable[[Any], Awaitable[T]]) -> T:
    """aiohttp calls this anew for each redirect."""
    request.headers.update(authorization(str(request.url)))
    return await send(request)


_HTTP_CLIENT = {"trust_env": True, "middlewares": (_with_token,)}  # it takes proxies and .netrc from the environment
_OPTIONS: dict[str, dict[str, Any]] = {
    "s3": {
        "use_listings_cache": False,
        "max_concurrency": 1,
    },  # listings hide others' writes; one stream shows progress
    "ftp": {"block_size": 16 << 20},  # each block is a transfer of its own
    **{protocol: {"client_kwargs": _HTTP_CLIENT} for protocol in _HTTP},
}


class Files:
    def __init__(
        self, settings: Settings, on_lost: Callable[[str], None], durable: bool = False, temporary_folder: str = ""
    ) -> None:
        """What is `durable` outlasts a power cut, if the files are on this machine.

        A file is first written under another name: in `temporary_folder`, or else beside its own place.
        """
        self._settings, self._on_lost, self._temporary_folder = settings, on_lost, temporary_folder
        self._protocol = settings.url.partition("://")[0].lower() if "://" in settings.url else "file"
        self._sync = sync if durable and self._protocol == "file" else lambda path: None
        self._timeouts = Timeouts(settings.timeout_s)
        self._opening, self._making_folders = threading.Lock(), threading.Lock()
        self._connect: Callable[[], Any] | None = None
        self._root = self._query = ""
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._timeouts.lose("the build was stopped")

    def read(self, name: str) -> bytes | None:
        """It does not ask first whether the file exists: over HTTP, a server that is down would seem empty."""
        with self._reading():
            return self._timeouts.ask(lambda: _unless_missing(lambda: bytes(self._system().cat_file(self._path(name)))))

    def size(self, name: str) -> int | None:
        return (self.info(name) or {}).get("size")

    def info(self, name: str) -> dict[str, Any] | None:
        """What fsspec knows of the file: its `size`, and whatever else the store tells."""
        with self._reading():
            return self._timeouts.ask(lambda: _unless_missing(lambda: dict(self._system().info(self._path(name)))))

    def download(self, name: str, path: str) -> None:
        """Leaves nothing at `path` if there is no such file."""
        marks = [0]

        def is_moving() -> bool:
            marks.append(os.path.getsize(path) if os.path.exists(path) else 0)
            return marks[-1] - marks[-2] >= _LEAST_BYTES

        def work() -> bool:
            self._system().get_file(self._path(name), path)
            return True

        with self._reading():
            if not self._timeouts.wait(lambda: _unless_missing(work), is_moving):
                remove(path)

    def write(self, name: str, data: bytes) -> None:
        self._put(name, len(data), lambda system, remote: system.pipe_file(remote, data))

    def upload(self, name: str, path: str) -> None:
        self._put(name, os.path.getsize(path), lambda system, remote: system.put_file(path, remote))

    def listing(self, folder: str) -> dict[str, dict[str, Any]]:
        """The `info` of all that a folder holds, by name."""
        with self._reading():
            found = self._timeouts.ask(lambda: _unless_missing(lambda: self._system().ls(self._path(folder), True)))
        return {each["name"].rpartition("/")[2]: each for each in found or ()}

    def sha256(self, name: str) -> str:
        """Reads the file without keeping it."""
        digest, moved = hashlib.sha256(), threading.Event()

        def is_moving() -> bool:
            has_moved = moved.is_set()
            moved.clear()
            return has_moved

        def work() -> None:
            with self._system().open(self._path(name), "rb", block_size=8 * _LEAST_BYTES) as file:
                while block := file.read(_LEAST_BYTES):
                    digest.update(block)
                    moved.set()

        with self._reading():
            self._timeouts.wait(lambda: _unless_missing(work), is_moving)
        return digest.hexdigest()

    def copy(self, source: str, name: str, size: int) -> None:
        def send(system: Any, remote: str) -> None:
            try:
                system.cp_file(self._path(source), remote)
            except NotImplementedError:
                system.pipe_file(remote, system.cat_file(self._path(source)))

        self._put(name, size, send)

    def move(self, source: str, name: str, size: int) -> None:
        self._write(size, lambda: self._rename(self._system(), self._path(source), self._path(name)))

    def remove(self, name: str) -> None:
        self._write(0, lambda: _unless_missing(lambda: self._system().rm_file(self._path(name))))

    def answers(self) -> bool:
        with contextlib.suppress(Unusable):
            self.read("ping")
        return not self._timeouts.lost

    def _put(self, name: str, size: int, send: Callable[[Any, str], None]) -> None:
        self._write(size, lambda: self._whole(name, send))

    def _write(self, size: int, work: Callable[[], object]) -> None:
        if self._protocol in _HTTP:
            raise Unusable("a cache over HTTP is read-only")
        # Uploads tell of no progress, so the cache must keep answering, and the time is that of the slowest download.
        deadline = time.monotonic() + self._settings.timeout_s * size / _LEAST_BYTES
        with self._reading():
            try:
                self._timeouts.wait(work, lambda: time.monotonic() < deadline and self.answers())
                return
            except Unusable:
                raise
            except Exception as error:  # one may be allowed to read and not to write
                reason = _reason(error)
        raise Unusable(reason)

    def _whole(self, name: str, send: Callable[[Any, str], None]) -> None:
        """An upload that is cut short must not take the place of another writer's whole file."""
        system, path = self._system(), self._path(name)
        if system.async_impl:  # an object store, which shows an object only once it is complete
            send(system, path)
            return
        stem = self._path(f"{self._temporary_folder}/file") if self._temporary_folder else path
        self._make_folder(system, temporary := f"{stem}.{uuid.uuid4().hex}.tmp")
        try:
            send(system, temporary)
            self._sync(temporary)
            self._rename(system, temporary, path)
        except Exception:
            with contextlib.suppress(Exception):
                system.rm_file(temporary)
            raise

    def _rename(self, system: Any, old: str, path: str) -> None:
        if system.async_impl:  # its `mv` would read a name as a pattern
            system.cp_file(old, path)
            system.rm_file(old)
            return
        if os.path.dirname(old) != os.path.dirname(path):
            self._make_folder(system, path)
        system.mv(old, path)
        self._sync(os.path.dirname(path))

    def _make_folder(self, system: Any, path: str) -> None:
        with self._making_folders:  # over FTP, the slower of two would fail
            system.makedirs(path.rpartition("/")[0], exist_ok=True)

    def _system(self) -> Any:
        assert self._connect
        return self._connect()

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}{self._query}"

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with self._opening:
                if self._connect is None and not self._timeouts.lost:
                    self._open()
            if self._timeouts.lost:
                raise Unusable(self._timeouts.lost)
            yield
        except Exception as error:  # each backend has exceptions of its own
            self._timeouts.lose(_reason(error))
            raise Unusable(self._timeouts.lost) from None
        finally:
            if self._timeouts.lost and not self._closed:
                self._on_lost(self._timeouts.lost)

    def _open(self) -> None:
        import fsspec  # a run with nothing to do never gets here

        url = self._settings.url
        try:
            kind = fsspec.get_filesystem_class(self._protocol.partition("::")[0])
        except ImportError:
            extra = _EXTRAS.get(self._protocol)
            raise Unusable(install_hint(extra) if extra else "install its fsspec package") from None
        except ValueError:
            raise Unusable("fsspec knows no such protocol") from None
        options = _OPTIONS.get(self._protocol, {})
        if self._protocol in _HTTP:
            url, mark, query = url.partition("?")
            self._query = mark + query
        system, root = self._timeouts.ask(lambda: fsspec.url_to_fs(url, **options)) if "://" in url else (kind(), url)
        if self._protocol == "file" and not self._settings.push and not self._timeouts.ask(lambda: os.path.isdir(root)):
            raise Unusable("there is no such folder")
        self._root = root.rstrip("/")
        # An FTP connection serves one thread, remembers listings, and is dropped by its server during a long compile.
        is_shared = self._protocol != "ftp"
        self._connect = (lambda: system) if is_shared else (lambda: fsspec.url_to_fs(url, **options)[0])


def _unless_missing(work: Callable[[], T]) -> T | None:
    try:
        return work()
    except FileNotFoundError as error:
        if _code(error) == "NoSuchBucket":
            raise
        return None
    except ftplib.error_perm as error:
        if _code(error) != "FTP status 550":
            raise
        return None


def _code(error: Exception) -> str | None:
    """The server's own word for what went wrong."""
    if isinstance(error, ftplib.Error) and str(error)[:3].isdecimal():
        return f"FTP status {str(error)[:3]}"
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _reason(error: Exception) -> str:
    """It never gives a library's own message, which may quote the URL."""
    if isinstance(error, Unusable | KilnError):
        return str(error)
    if isinstance(status := getattr(error, "status", None), int):
        return f"HTTP status {status}"
    number = getattr(error, "errno", None)
    is_plain = isinstance(number, int) and number > 1  # TLS and name look-ups use 1 and less for codes of their own
    return _code(error) or (os.strerror(number) if number and is_plain else type(error).__name__)
