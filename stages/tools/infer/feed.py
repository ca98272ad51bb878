"""Feeds footage through a release frame by frame, and writes what comes out."""

import contextlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.families import Wiring, wire
from modelkiln_runtime.format.manifest import Manifest, need_own_units
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.loading import load
from modelkiln_runtime.run import arguments
from modelkiln_runtime.run.calibration import camera_matrix
from modelkiln_runtime.run.models import DrivingModel, MonitoringModel
from modelkiln_runtime.run.outputs import Parsed
from stages.footage import cameras
from stages.process.channel import channel
from stages.protocol.messages import Context
from stages.protocol.tools import Infer
from stages.tools.infer import drawing

FORMAT_VERSION = 1
_LEAD_IN = 4  # extra calls on the first picture, so that the model's earlier frame is not blank


def run(params: Infer, context: Context) -> None:
    with Release(params.release.path) as release:
        manifest = release.manifest
    need_own_units(manifest)
    if not manifest.cameras:
        advice = "give it `cameras` and build" if manifest.has_warp else "call `run` from Python"
        raise KilnError(f"{manifest.model} has no warp, so it cannot take pictures: {advice}")
    wiring, folder = wire(manifest.interfaces, manifest.model_size, manifest.frame_skip), params.results.path
    views = ("road", "wide") if wiring.driving else ("driver",)
    moments = cameras.shots(params.footage.path, views, params.focal_length)
    first = next(moments)
    camera = first[views[0]].camera_among(manifest.cameras)
    matrices = [shot.matrix(camera, view, params.calibration, manifest.model_size) for view, shot in first.items()]
    inputs = _inputs(wiring, params)
    model = load(params.release.path, camera, zeros=tuple(wiring.given))
    assert isinstance(model, DrivingModel | MonitoringModel)
    if manifest.synthetic:
        channel.note(f"{manifest.model} has made-up weights, so its outputs mean nothing")
    folder.mkdir()
    caption = manifest.model + " (made-up weights)" * manifest.synthetic
    with _video(folder / "drive.mp4", first[views[0]]) if wiring.driving else contextlib.nullcontext() as append:
        for index, moment in enumerate(itertools.chain([first], moments)):
            channel.progress(index, None, "frames")
            shot, given = moment[views[0]], (*(each.frame(camera) for each in moment.values()), *matrices)
            for _ in range(1 + _LEAD_IN if wiring.driving and not index else 1):
                outputs = model.step(*given, **inputs)
            name = shot.file.name if shot.file else f"frame{index:05}"
            _write_outputs(folder / f"{name}.json", manifest, outputs)
            if append:
                projection = camera_matrix(shot.picture.size, shot.focal_length, params.calibration)
                append(drawing.on_the_road(shot.picture, outputs, projection, caption))
            if shot.file or not index:  # a video has too many frames for pictures of each
                _seen(model.warp(*given), manifest).save(folder / f"{name}.seen.png")
                if above := drawing.from_above(outputs, caption):
                    above.save(folder / f"{name}.above.png")


def _seen(warped: Any, manifest: Manifest) -> Image.Image:
    if manifest.monitoring:
        return Image.fromarray(warped.reshape(manifest.model_size[::-1]))
    return drawing.driving_view(warped)


def _video(path: Path, shot: cameras.Shot) -> contextlib.AbstractContextManager[Callable[[Image.Image], None] | None]:
    """Opens the video for writing. Without PyAV it only prints a note, and the pictures are still run."""
    try:
        video = cameras.video_module(f"writing {path.name}")
    except KilnError as error:
        channel.note(str(error))
        return contextlib.nullcontext()
    writer: contextlib.AbstractContextManager[Callable[[Image.Image], None]] = video.writing(path, shot.picture.size)
    return writer


def _inputs(wiring: Wiring, params: Infer) -> dict[str, Any]:
    """Returns the inputs that pictures do not supply, and tells the user which values are assumed."""
    given, chosen = wiring.given, params.inputs
    arguments.check_names(chosen, [*given, *(["desire"] if wiring.driving else [])])
    usual = {"traffic_convention": [1.0, 0.0], "calib": params.calibration}
    assumed = {name: usual.get(name) for name in given if name not in chosen}
    if assumed:
        shown = (f"{name} {' '.join(f'{value:g}' for value in values or [0])}" for name, values in assumed.items())
        channel.note(f"assuming {', '.join(shown)}: set others with --input")
    return {name: values for name, values in (assumed | chosen).items() if values}


def _write_outputs(path: Path, manifest: Manifest, outputs: Parsed) -> None:
    values = {name: np.where(np.isfinite(array), array, np.array(None)).tolist() for name, array in outputs.items()}
    record = {"format_version": FORMAT_VERSION, "model": manifest.model, "synthetic": manifest.synthetic}
    path.write_text(json.dumps(record | {"outputs": values}) + "\n", encoding="utf-8")
