"""The folder or fsspec URL that is published to."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import read_sealed, write_sealed
from modelkiln_runtime.format.manifest import Blob
from pipeline.cache.remote_files import Files
from pipeline.cache.settings import Settings
from pipeline.cache.timeouts import Unusable
from stages.protocol.urls import public

_TIMEOUT_S = 300
_MEMORY = "published 1"


@dataclass(frozen=True)
class Upload:
    name: str  # at the destination
    blob: Blob
    source: Path | Callable[[], bytes]


class Destination:
    """To compare a file takes a download. So where the store gives an ETag, its sha256 is remembered in `memory`."""

    def __init__(self, place: str, memory: str) -> None:
        if place.lower().startswith(("http://", "https://")):
            raise KilnError(f"cannot write to {public(place)}: give the folder or bucket that it serves")
        if "://" not in place and (not place or re.match(r"[\w+.@-]+:", place)):
            raise KilnError(f"{public(place)!r} is neither a folder nor a URL such as s3://bucket/prefix")
        url = place if "://" in place else os.path.abspath(os.path.expanduser(place))
        self.shown = (public(url) if "://" in url else url).rstrip("/")
        self._files = Files(Settings(url, True, None, _TIMEOUT_S), lambda reason: None, durable=True)
        self._memory = memory
        self._known: dict[str, list[str]] = json.loads(read_sealed(memory, _MEMORY) or "{}")

    def close(self) -> None:
        self._files.close()
        if self._known:
            write_sealed(self._memory, _MEMORY, json.dumps(self._known).encode())

    def read(self, name: str) -> bytes | None:
        with self._trying("read", name):
            return self._files.read(name)

    def holds(self, upload: Upload) -> bool | None:
        """None if it has no such file. A catalog is no witness: a publish may have been cut short after the files."""
        with self._trying("read", upload.name):
            if not (info := self._files.info(upload.name)):
                return None
            key, tag = f"{self.shown}/{upload.name}", info.get("ETag") or info.get("etag")
            if info["size"] != upload.blob.size:
                return False
            if tag and self._known.get(key) == [tag, upload.blob.sha256]:
                return True
            with tempfile.TemporaryDirectory(prefix="modelkiln-") as scratch:
                self._files.download(upload.name, copy := f"{scratch}/copy")
                is_same = os.path.exists(copy) and Blob.of(Path(copy)) == upload.blob
            if is_same and tag:
                self._known[key] = [tag, upload.blob.sha256]
            return is_same

    def is_link(self, name: str) -> bool:
        with self._trying("read", name):
            return bool((self._files.info(name) or {}).get("islink"))

    def send(self, upload: Upload) -> None:
        """Whole or not at all, and then reads it back."""
        self._known.pop(f"{self.shown}/{upload.name}", None)
        with self._trying("write", upload.name):
            if isinstance(upload.source, Path):
                self._files.upload(upload.name, str(upload.source))
            else:
                self._files.write(upload.name, upload.source())
        if not self.holds(upload):
            raise KilnError(f"{self.shown}/{upload.name} reads back differently from what was sent: publish again")

    @contextlib.contextmanager
    def _trying(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except Unusable as error:
            raise KilnError(f"cannot {verb} {self.shown}/{name}: {error}") from None
