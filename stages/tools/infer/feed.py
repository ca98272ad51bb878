"""Feeds pictures through a release as consecutive frames, and writes what comes out."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import Wiring, wire
from modelkiln_runtime.format.manifest import Manifest
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.loading import load
from modelkiln_runtime.run import arguments
from modelkiln_runtime.run.calibration import known_focal_length, warp_matrix
from modelkiln_runtime.run.models import DrivingModel, MonitoringModel
from modelkiln_runtime.run.outputs import Parsed
from modelkiln_runtime.run.samples import Array
from stages.process.channel import channel
from stages.protocol.messages import Context
from stages.protocol.tools import Infer
from stages.tools.infer import drawing, photo
from stages.tools.pictures import for_model_size

FORMAT_VERSION = 1
_LEAD_IN = 4  # steps on the first picture, after which the earlier of a model's two frames is no longer blank


def run(params: Infer, context: Context) -> None:
    folder = params.results.path
    with Release(params.release.path) as release:
        manifest = release.manifest
    if not manifest.cameras:
        advice = "call `run` from Python" if manifest.family == "network" else "give it `cameras` and build"
        raise KilnError(f"{manifest.model} has no warp, so it cannot take pictures: {advice}")
    wiring = wire(manifest.interfaces, manifest.model_size, manifest.frame_skip)
    paths = _pictures(params.pictures.path)
    size = photo.open_picture(paths[0]).size
    camera = photo.camera_for(size, manifest.cameras)
    focal_length = _focal_length(params.focal_length, size, "road" if wiring.driving else "driver")
    inputs = _inputs(wiring, params)
    model = load(params.release.path, camera, zeros=tuple(wiring.given))
    if manifest.synthetic:
        channel.note(f"{manifest.model} has made-up weights, so its outputs mean nothing")
    folder.mkdir()
    for index, path in enumerate(paths):
        channel.progress(index, len(paths), "pictures")
        picture = photo.open_picture(path)
        if picture.size != size:
            raise KilnError(f"{path} is {picture.size}, and {paths[0].name} is {size}: give frames of one camera")
        frame = photo.as_frame(picture, focal_length, camera)
        views = ("road", "wide") if wiring.driving else ("driver",)
        matrices = [_matrix(manifest, camera, view, params.calibration, frame.focal_length) for view in views]
        cameras = (*[frame.nv12] * len(views), *matrices)
        if isinstance(model, DrivingModel):
            for _ in range(1 if index else 1 + _LEAD_IN):
                outputs = model.step(*cameras, **inputs)
            drawing.driving_view(model.warp(*cameras)).save(folder / f"{path.name}.seen.png")
            if above := drawing.from_above(outputs, manifest.model + " (made-up weights)" * manifest.synthetic):
                above.save(folder / f"{path.name}.above.png")
        elif isinstance(model, MonitoringModel):
            outputs = model.step(*cameras, **inputs)
            seen = model.warp(*cameras).reshape(manifest.model_size[::-1])
            Image.fromarray(seen).save(folder / f"{path.name}.seen.png")
        _write_outputs(folder / f"{path.name}.json", manifest, outputs)


def _pictures(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    paths = [path for path in source.iterdir() if path.suffix.lower() in readable and not path.name.startswith(".")]
    if not paths:
        raise KilnError(f"{source} holds no pictures: name a picture, or the folder that they are in")
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda number: number[0].zfill(32), path.name), path.name))


def _focal_length(given: float | None, size: photo.Size, view: str) -> float:
    if (known := known_focal_length(size, view) if given is None else given) is not None:
        return known
    guess = photo.guess_focal_length(size, view)
    channel.note(f"no camera of {size[0]}x{size[1]} is known: guessing --focal-length {guess:.0f}")
    return guess


def _inputs(wiring: Wiring, params: Infer) -> dict[str, Any]:
    """A picture says nothing of a model's other inputs, so the user is told what stands in for them."""
    given, chosen = wiring.given, params.inputs
    arguments.check_names(chosen, [*given, *(["desire"] if wiring.driving else [])])
    usual = {"traffic_convention": [1.0, 0.0], "calib": params.calibration}
    assumed = {name: usual.get(name) for name in given if name not in chosen}
    if assumed:
        shown = (f"{name} {' '.join(f'{value:g}' for value in values or [0])}" for name, values in assumed.items())
        channel.note(f"assuming {', '.join(shown)}: set others with --input")
    return {name: values for name, values in (assumed | chosen).items() if values}


def _matrix(manifest: Manifest, camera: photo.Size, view: str, calibration: list[float], focal_length: float) -> Array:
    return for_model_size(warp_matrix(camera, view, calibration, focal_length), view, manifest.model_size)


def _write_outputs(path: Path, manifest: Manifest, outputs: Parsed) -> None:
    values = {name: np.where(np.isfinite(array), array, np.array(None)).tolist() for name, array in outputs.items()}
    record = {"format_version": FORMAT_VERSION, "model": manifest.model, "synthetic": manifest.synthetic}
    path.write_text(json.dumps(record | {"outputs": values}) + "\n", encoding="utf-8")
