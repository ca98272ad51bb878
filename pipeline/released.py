"""Holds a release against the registry that it should stand for."""

from modelkiln_runtime.manifest import Manifest
from pipeline.registry.load import Model


def lacking_cameras(model: Model, manifest: Manifest) -> list[str]:
    if manifest.family == "network":  # it has no use for them
        return []
    return [
        f"the registry declares the camera {width}x{height}, and the release lacks it: build it again"
        for width, height in model.cameras
        if (width, height) not in manifest.cameras
    ]
