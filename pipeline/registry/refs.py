"""Where openpilot keeps a component at a commit or tag. The names and the folder have changed over the years."""

from urllib.parse import quote

from pipeline.registry.staging import BIG_PREFIX

_BY_REF = "https://github.com/commaai/openpilot/raw"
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


def candidates(base: str | None, ref: str, component: str, is_big: bool) -> list[str]:
    address, mark, query = (base or _BY_REF).partition("?")
    root, prefix = f"{address.rstrip('/')}/{quote(ref)}", BIG_PREFIX * is_big
    return [f"{root}/{folder}/{prefix}{file}{mark}{query}" for folder in _FOLDERS for file in FILES[component]]


def mirrors(base: str | None, ref: str, component: str, sha256: str) -> list[str]:
    """Returns every URL to try; the hash decides which is right.

    comma's stores are left out if the user names a server of their own.
    """
    urls = [url for is_big in (False, True) for url in candidates(base, ref, component, is_big)]
    return urls if base else [*urls, *(f"{store}/{sha256}" for store in _BY_HASH)]
