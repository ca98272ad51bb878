"""Finds a model's files on a server, and stores and hashes them for `modelkiln add`."""

from stages.fetch.download import download, download_unpinned
from stages.fetch.mirrors import RetryPolicy, try_mirrors
from stages.fetch.transfer import Pointer, read_start
from stages.onnx_io.onnx_wire import external_sizes
from stages.protocol.messages import Context
from stages.protocol.tools import Pin, Pinned
from stages.protocol.urls import Absent, beside, public


def run(params: Pin, context: Context) -> dict[str, Pinned]:
    for candidates in params.search:
        found = {component: _pin_first(context, urls) for component, urls in candidates.items()}
        if pins := {component: pin for component, pin in found.items() if pin}:
            return pins
    return {component: _pin(context, url) for component, url in params.urls.items()}


def _pin_first(context: Context, urls: list[str]) -> Pinned | None:
    """Only a plain "not found" is a no. A component skipped over a passing fault would pin another model."""
    policy = RetryPolicy()

    def start_of(url: str) -> bytes | None:
        try:
            return read_start(url, policy.timeout_s)
        except Absent:
            return None

    for url in urls:
        if (start := try_mirrors([url], policy, start_of)) is not None:
            pointer = Pointer.parse(start)
            return Pinned(pointer.sha256, pointer.size, {}) if pointer else _pin(context, url)
    return None


def _pin(context: Context, url: str) -> Pinned:
    sha256, size = download_unpinned([url], context.cache, context.scratch)
    with download([url], sha256, size, context.cache, context.scratch).open("rb") as file:
        locations = external_sizes(file, public(url))
    external = {name: download_unpinned([beside(url, name)], context.cache, context.scratch)[0] for name in locations}
    return Pinned(sha256, size, external)
