"""Where the remote cache is and how it is used: the registry's word, unless the environment overrides it."""

import os
import re
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from modelkiln_runtime.errors import KilnError
from pipeline.registry.load import Registry
from pipeline.registry.schema import Positive
from pipeline.registry.sources import resolve_path
from stages.protocol.urls import public

REMOTE, PUSH = "MODELKILN_REMOTE", "MODELKILN_PUSH"
SIGNING_KEY, TIMEOUT = "MODELKILN_SIGNING_KEY", "MODELKILN_REMOTE_TIMEOUT"
VARIABLES = (REMOTE, PUSH, SIGNING_KEY, TIMEOUT)
_TIMEOUT_S = 10


@dataclass(frozen=True)
class Settings:
    url: str = field(repr=False)  # or an absolute folder; it may hold credentials, so only `shown` is ever printed
    push: bool
    signing_key: bytes | None = field(repr=False)
    timeout_s: float

    @property
    def shown(self) -> str:
        return public(self.url)


def read(registry: Registry) -> Settings | None:
    cache = registry.settings.cache
    url = os.environ.get(REMOTE, cache.remote or "").strip()
    if not url:
        if _variable(PUSH, bool, "true or false", cache.push and REMOTE not in os.environ):
            raise KilnError(f"there is no remote cache to push to: set cache.remote in models.yaml, or {REMOTE}")
        return None
    if "://" not in url:
        if re.match(r"[\w+.-]+:", url):
            raise KilnError(f"the remote cache {public(url)} is neither a folder nor a URL such as s3://bucket/prefix")
        url = str(resolve_path(registry.root, url))
    # CI systems pass a secret that is missing as empty text, which must not turn the check off.
    if (key := os.environ.get(SIGNING_KEY)) is not None and not key.strip():
        raise KilnError(f"{SIGNING_KEY} is empty: give it the key, or unset it to accept unsigned entries")
    push = _variable(PUSH, bool, "true or false", cache.push)
    timeout_s = _variable(TIMEOUT, Positive, "a number of seconds above 0", _TIMEOUT_S)
    return Settings(url, push, os.fsencode(key.strip()) if key else None, min(timeout_s, 1e6))


def for_cluster(address: str, settings: Settings | None) -> Settings:
    """Checks what a build and a worker both need. A cluster works by pushing, so to ask for one is to ask for that."""
    if not (match := re.fullmatch(r"(?:tcp|tls)://[^/@\s]+:([0-9]{1,5})", address)) or int(match[1]) > 65535:
        raise KilnError(f"a cluster's address is tcp://HOST:PORT or tls://HOST:PORT, not {public(address)!r}")
    if settings is None:
        raise KilnError(
            f"a cluster's files travel through the remote cache: set cache.remote in models.yaml, or {REMOTE}"
        )
    return replace(settings, push=True)


def _variable(name: str, kind: Any, rule: str, default: Any) -> Any:
    text = os.environ.get(name, "").strip()
    try:
        return msgspec.convert(text, kind, strict=False) if text else default
    except msgspec.ValidationError:
        raise KilnError(f"{name} must be {rule}") from None
