"""For `modelkiln add`, finds a model's files on a server, and stores and hashes them."""

from http import HTTPStatus

import requests

from stages.fetch.download import RetryPolicy, download, download_unpinned
from stages.onnx_io.onnx_wire import external_sizes
from stages.protocol.messages import Context
from stages.protocol.tools import Pin, Pinned
from stages.protocol.urls import beside, public


def run(params: Pin, context: Context) -> dict[str, Pinned]:
    urls = params.urls or next(filter(None, map(_present, params.search)), {})
    return {component: _pin(context, url) for component, url in urls.items()}


def _present(candidates: dict[str, list[str]]) -> dict[str, str]:
    found = {component: next(filter(_may_exist, urls), None) for component, urls in candidates.items()}
    return {component: url for component, url in found.items() if url}


def _may_exist(url: str) -> bool:
    """Only a plain "not found" is a no. A component skipped over a passing fault would pin another model."""
    try:
        with requests.get(url, stream=True, timeout=RetryPolicy().timeout_s) as response:
            return response.status_code != HTTPStatus.NOT_FOUND
    except (requests.RequestException, ValueError):
        return True  # the download tries again, and names the fault


def _pin(context: Context, url: str) -> Pinned:
    sha256, size = download_unpinned([url], context.cache, context.scratch)
    with download([url], sha256, size, context.cache, context.scratch).open("rb") as file:
        locations = external_sizes(file, public(url))
    external = {name: download_unpinned([beside(url, name)], context.cache, context.scratch)[0] for name in locations}
    return Pinned(sha256, size, external)
