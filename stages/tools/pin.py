"""For `modelkiln add`, finds a model's files on a server, and stores and hashes them."""

from http import HTTPStatus
from typing import Any

import requests

from modelkiln_runtime.format import records
from stages.fetch.download import RetryPolicy, download, download_unpinned
from stages.onnx_io.onnx_wire import external_sizes
from stages.protocol.request import Request
from stages.protocol.urls import beside, public


def run(request: Request) -> None:
    """`urls` gives each component's address. Or else `search` lists the kinds of model, each with its candidates."""
    urls = request.params.get("urls") or next(filter(None, map(_present, request.params["search"])), {})
    records.write(request.outputs["found"], {component: _pin(request, url) for component, url in urls.items()})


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


def _pin(request: Request, url: str) -> dict[str, Any]:
    sha256, size = download_unpinned([url], request.cache, request.scratch)
    with download([url], sha256, size, request.cache, request.scratch).open("rb") as file:
        locations = external_sizes(file, public(url))
    external = {name: download_unpinned([beside(url, name)], request.cache, request.scratch)[0] for name in locations}
    return {"sha256": sha256, "size": size} | ({"external_data": external} if external else {})
