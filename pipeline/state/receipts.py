"""A receipt is written after each step. One comparison with it decides whether the step is stale, and says why."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from modelkiln_runtime.files import write_atomically
from pipeline.digests import ABSENT
from pipeline.state.key import Key

FORMAT_VERSION = 2  # a receipt of another version counts as none, so its step is restored or run again


class Receipt(msgspec.Struct, frozen=True):
    version: int
    key: Key | None = None
    outputs: dict[str, str] = {}
    files: tuple[str, ...] | None = None  # the outputs' paths in the model's build folder, which a later plan may lack
    seconds: float = 0  # how long the stage took, here or wherever its outputs were cached
    failure: str | None = None
    forgotten: bool = False  # the next run may not even restore it
    provisional: str | None = None  # why the outputs served only the build that made them
    cache_files: tuple[str, ...] = ()  # the kernels and templates that its stage used, which eviction spares
    notes: tuple[str, ...] = ()  # what its stage told the user, for a cache entry that is pushed later


_decoder = msgspec.json.Decoder(Receipt)


def read(path: str) -> Receipt | None:
    try:
        with open(path, "rb") as file:
            receipt = _decoder.decode(file.read())
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    return receipt if receipt.version == FORMAT_VERSION else None


class Proof(msgspec.Struct):
    """What a receipt of any version shows that modelkiln wrote."""

    version: int
    outputs: dict[str, str]
    files: tuple[str, ...] | None = None  # an earlier release's receipt has only the hashes

    def covers(self, name: str, digest: str) -> bool:
        """The name tells an output from a user's copy of it. A delta whose base was rebuilt has no hash any more."""
        if self.files is None:
            return digest != ABSENT and digest in self.outputs.values()
        return name in self.files and digest in (ABSENT, *self.outputs.values())


def proof(path: str) -> Proof | None:
    try:
        with open(path, "rb") as file:
            return msgspec.json.decode(file.read(), type=Proof)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def written(path: str) -> dict[str, str]:
    return found.outputs if (found := proof(path)) else {}


def write(path: str, **content: Any) -> None:
    write_atomically(path, msgspec.json.encode(Receipt(FORMAT_VERSION, **content)))


class Difference(msgspec.Struct, frozen=True):
    """pipeline.explain.causes puts it into words."""

    part: str  # receipt, stage, code, inputs, params, toolchain, tuning or outputs
    name: str
    old: Any = None
    new: Any = None


NEVER_BUILT = Difference("receipt", "it has not been built")


def differences(receipt: Receipt | None, key: Key, outputs: Callable[[], Mapping[str, str]]) -> Iterator[Difference]:
    """A step is fresh when there are none. Its outputs are hashed last, which a caller that stops early is spared."""
    if receipt is None:
        yield NEVER_BUILT
        return
    if receipt.failure:
        yield Difference("receipt", f"it failed: {receipt.failure}")
    elif receipt.provisional:
        yield Difference("receipt", f"its last run met a fault that may have passed: {receipt.provisional}")
    elif receipt.key is None:
        yield Difference("receipt", "it was forgotten")
    if receipt.key is not None and receipt.key != key:
        for part in Key.__struct_fields__:
            yield from changes(part, "", getattr(receipt.key, part), getattr(key, part))
    if receipt.key is not None and not receipt.failure:
        yield from changes("outputs", "", receipt.outputs, outputs())


def changes(part: str, name: str, old: Any, new: Any) -> Iterator[Difference]:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from changes(part, key if name in ("", "env") else f"{name}.{key}", old.get(key), new.get(key))
    else:
        yield Difference(part, name, old, new)
