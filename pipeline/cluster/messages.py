"""What a build and a worker tell each other through the scheduler. It holds no file's content and no credentials."""

import hashlib
from typing import Any

import msgspec

from modelkiln_runtime.files import seal
from pipeline.cache.settings import Settings
from pipeline.digests import Digests
from pipeline.state.code import OwnCode
from pipeline.state.key import Key
from stages.protocol.code import PACKAGES
from stages.protocol.failures import StageFailure

NAME = "modelkiln-3"  # names a worker's offer and the topic of its events, and holds this format's version


class Offer(msgspec.Struct, frozen=True):
    """What a worker can build."""

    code: str
    signer: str
    toolchains: dict[str, dict[str, Any]]  # by the worker's name for the target

    def resource(self, toolchain: dict[str, Any]) -> str:
        """dask routes by it, so a worker that joins later gets its share, and one that differs gets nothing."""
        likeness = msgspec.json.encode([self.code, self.signer, toolchain], order="sorted")
        return f"{NAME}-{hashlib.sha256(likeness).hexdigest()[:16]}"


class Order(msgspec.Struct, frozen=True):
    """A job without its paths. The inputs are in the remote cache, under the digests in `key`."""

    id: str
    task: str
    key: Key
    packed: str  # the stage's parameters, with each file's name in place of its path
    timeout_s: float
    affinity: str | None = None

    def entry_key(self, provisional: str | None) -> str:
        """Provisional outputs travel under a key of this order's own, where no other build looks."""
        return hashlib.sha256(self.id.encode()).hexdigest() if provisional else self.key.digest


class OrderEvent(msgspec.Struct, frozen=True, omit_defaults=True):
    """A worker's news of an order. The last has `done`, `failure` or `cache_trouble`."""

    id: str
    started: str | None = None  # the worker's name
    update: bytes | None = None  # an update of the stage's, encoded
    log: bytes = b""
    done: bool = False  # the step's entry is in the remote cache
    provisional: str | None = None  # why the outputs may serve only this build
    failure: StageFailure | None = None
    cache_trouble: str | None = None


def own_code(digests: Digests) -> str:
    return OwnCode(digests, ("pipeline", *PACKAGES)).whole()


def signer(settings: Settings) -> str:
    """Identifies the signing key, and tells no more about it than any cache entry does."""
    return hashlib.sha256(seal(NAME, b"", settings.signing_key)).hexdigest()[:16]
