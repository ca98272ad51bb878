"""Where openpilot keeps a component at a commit or tag. The names and the folder have changed over the years."""

from collections.abc import Sequence
from urllib.parse import quote

from pipeline.registry.staging import BIG_PREFIX

_GITHUB = "https://github.com"
_BY_REF = f"{_GITHUB}/commaai/openpilot/raw"
_BY_HASH = (  # older models are in one of these stores, and newer ones in the other
    "https://huggingface.co/buckets/commaai/openpilot-lfs/resolve/sha256",
    "https://gitlab.com/commaai/openpilot-lfs.git/gitlab-lfs/objects",
)
_FOLDERS = ("selfdrive/modeld/models", "openpilot/selfdrive/modeld/models", "models")
FILES = {
    "vision": ("driving_vision.onnx",),
    "policy": ("driving_policy.onnx",),
    "on_policy": ("driving_on_policy.onnx",),
    "off_policy": ("driving_off_policy.onnx",),
    "supercombo": ("driving_supercombo.onnx", "supercombo.onnx"),
    "dmonitoring": ("dmonitoring_model.onnx",),
}


def bases(repo: str | None, openpilot_url: str | None) -> list[str]:
    """Returns the addresses that a ref may follow. A repository's URL may be given with its `/raw` or without."""
    if not repo:
        return [openpilot_url or _BY_REF]
    if "://" not in repo:
        return [f"{_GITHUB}/{repo.removesuffix('.git')}/raw"]
    address, mark, query = repo.partition("?")
    address = address.rstrip("/").removesuffix(".git")
    return [repo] if address.endswith("/raw") else [f"{address}/raw{mark}{query}", repo]


def candidates(bases: Sequence[str], ref: str, component: str, is_big: bool) -> list[str]:
    return [
        f"{address.rstrip('/')}/{quote(ref)}/{folder}/{BIG_PREFIX * is_big}{file}{mark}{query}"
        for address, mark, query in (base.partition("?") for base in bases)
        for folder in _FOLDERS
        for file in FILES[component]
    ]


def mirrors(bases: Sequence[str], ref: str, component: str, sha256: str, big_first: bool) -> list[str]:
    """Returns every URL to try; the hash decides which is right.

    comma's stores are left out if the user names a server of their own.
    """
    urls = [url for is_big in (big_first, not big_first) for url in candidates(bases, ref, component, is_big)]
    return [*urls, *(f"{store}/{sha256}" for store in _BY_HASH)] if _BY_REF in bases else urls
