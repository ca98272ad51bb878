"""Where openpilot keeps a component at a commit or tag. The names and the folder have changed over the years."""

from urllib.parse import quote

_BY_REF = "https://github.com/commaai/openpilot/raw"
_BY_HASH = "https://gitlab.com/commaai/openpilot-lfs.git/gitlab-lfs/objects"
_FOLDERS = ("selfdrive/modeld/models", "openpilot/selfdrive/modeld/models")
FILES = {
    "vision": ("driving_vision.onnx",),
    "policy": ("driving_policy.onnx",),
    "on_policy": ("driving_on_policy.onnx",),
    "off_policy": ("driving_off_policy.onnx",),
    "supercombo": ("driving_supercombo.onnx", "supercombo.onnx"),
    "dmonitoring": ("dmonitoring_model.onnx",),
}


def candidates(base: str | None, ref: str, component: str) -> list[str]:
    root = f"{(base or _BY_REF).rstrip('/')}/{quote(ref)}"
    return [f"{root}/{folder}/{file}" for folder in _FOLDERS for file in FILES[component]]


def mirrors(base: str | None, ref: str, component: str, sha256: str) -> list[str]:
    """The hash tells which candidate is the one. Whoever names a server of their own is sent to no other."""
    return [*candidates(base, ref, component), *([] if base else [f"{_BY_HASH}/{sha256}"])]
