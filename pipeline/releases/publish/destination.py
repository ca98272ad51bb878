"""The folder or fsspec URL that is published to."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import read_sealed, write_sealed
from modelkiln_runtime.format.manifest import Blob
from pipeline.cache.remote_files import Files
from pipeline.cache.settings import Settings
from pipeline.cache.timeouts import Unusable
from stages.forks.publication import Upload
from stages.protocol.urls import public

_TIMEOUT_S = 300
_ETAGS_SEAL = "published 1"


class Destination:
    """A place to publish to.

    Comparing a file takes a download, so `etags_file` remembers the sha256 for each ETag that the store gives.
    """

    def __init__(self, place: str, etags_file: str) -> None:
        if place.lower().startswith(("http://", "https://")):
            raise KilnError(f"cannot write to {public(place)}: give the folder or bucket that it serves")
        if "://" not in place and (not place or re.match(r"[\w+.@-]+:", place)):
            raise KilnError(f"{public(place)!r} is neither a folder nor a URL such as s3://bucket/prefix")
        url = place if "://" in place else os.path.abspath(os.path.expanduser(place))
        self.shown = (public(url) if "://" in url else url).rstrip("/")
        self._files = Files(Settings(url, True, None, _TIMEOUT_S), lambda reason: None, durable=True)
        self._etags_file = etags_file
        self._etags: dict[str, list[str]] = json.loads(read_sealed(etags_file, _ETAGS_SEAL) or "{}")

    def close(self) -> None:
        self._files.close()
        if self._etags:
            write_sealed(self._etags_file, _ETAGS_SEAL, json.dumps(self._etags).encode())

    def read(self, name: str) -> bytes | None:
        with self._trying("read", name):
            return self._files.read(name)

    def holds(self, upload: Upload) -> bool | None:
        """Whether the file there is the same, or None if there is none.

        The catalog there cannot tell us, since an earlier publish may have stopped between the files and the catalog.
        """
        with self._trying("read", upload.name):
            if not (info := self._files.info(upload.name)):
                return None
            key, tag = f"{self.shown}/{upload.name}", info.get("ETag") or info.get("etag")
            if info["size"] != upload.blob.size:
                return False
            if tag and self._etags.get(key) == [tag, upload.blob.sha256]:
                return True
            with tempfile.TemporaryDirectory(prefix="modelkiln-") as scratch:
                self._files.download(upload.name, copy := f"{scratch}/copy")
                is_same = os.path.exists(copy) and Blob.of(Path(copy)) == upload.blob
            if is_same and tag:
                self._etags[key] = [tag, upload.blob.sha256]
            return is_same

    def is_link(self, name: str) -> bool:
        with self._trying("read", name):
            return bool((self._files.info(name) or {}).get("islink"))

    def send(self, upload: Upload) -> None:
        """Writes the file whole or not at all, and then reads it back."""
        self._etags.pop(f"{self.shown}/{upload.name}", None)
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
