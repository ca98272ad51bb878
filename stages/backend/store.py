"""What compiles keep for later compiles: immutable files in the cache folder, each named by its key and self-verifying.

A file is the hex sha256 of its key and body, a newline, and the body. It needs only the standard library.
"""

import contextlib
import hashlib
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

from stages.process.channel import channel

KINDS = ("kernels", "templates")  # those that machines share
_SEAL_BYTES = 65


def _seal(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).hexdigest().encode() + b"\n"


def body_of(key: str, content: bytes) -> bytes | None:
    """None for a file that is damaged, or that belongs to another key."""
    body = content[_SEAL_BYTES:]
    return body if content[:_SEAL_BYTES] == _seal(key, body) else None


@dataclass(frozen=True)
class Store:
    cache: Path
    kind: str

    def path(self, key: str) -> Path:
        return self.cache / self.kind / key

    def _share(self, key: str) -> None:
        if self.kind in KINDS:
            channel.want(f"{self.kind}/{key}")

    def get(self, key: str) -> bytes | None:
        self._share(key)
        body = None
        with contextlib.suppress(OSError):
            body = body_of(key, self.path(key).read_bytes())
            os.utime(self.path(key))  # eviction goes by this time
        return body

    def put(self, key: str, body: bytes) -> None:
        """A cache that cannot be written to only costs time."""
        temporary = self.path(f"{uuid.uuid4().hex}.tmp")
        with contextlib.suppress(OSError):
            try:
                temporary.parent.mkdir(parents=True, exist_ok=True)
                temporary.write_bytes(_seal(key, body) + body)
                temporary.replace(self.path(key))
                self._share(key)
            finally:
                temporary.unlink(missing_ok=True)
