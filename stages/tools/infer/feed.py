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
from modelkiln_runtime.format.families import wire
from modelkiln_runtime.format.manifest import Manifest, need_own_units
from modelkiln_runtime.format.release import Release
from modelkiln_runtime.loading import load
from modelkiln_runtime.run import arguments
from modelkiln_runtime.run.models import DrivingModel, MonitoringModel
from modelkiln_runtime.run.outputs import Parsed
from stages.footage.cameras import Shot
from stages.footage.inputs import StepInputs, views_of
from stages.footage.recording import Recording
from stages.footage.sources import video_module
from stages.process.channel import channel
from stages.protocol.footage import Overrides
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
    arguments.check_names(params.inputs, [*wiring.given, *(["desire"] if wiring.driving else [])])
    views, overrides = views_of(wiring), Overrides(params.focal_length, params.calibration, params.inputs)
    recording = Recording(params.footage.path, views, overrides)
    inputs, moments = StepInputs(recording, wiring, manifest.cameras), iter(recording)
    camera = inputs.camera(first := next(moments))
    model = load(params.release.path, camera)
    assert isinstance(model, DrivingModel | MonitoringModel)
    if manifest.synthetic:
        channel.note(f"{manifest.model} has made-up weights, so its outputs mean nothing")
    folder.mkdir()
    caption = manifest.model + " (made-up weights)" * manifest.synthetic
    with _video(folder / "drive.mp4", first.shots["road"]) if wiring.driving else contextlib.nullcontext() as append:
        for index, moment in enumerate(itertools.chain([first], moments)):
            channel.progress(index, None, "frames")
            shot, given = moment.shots[views[0]], (*inputs.frames(moment), *inputs.matrices(moment))
            name, keywords = moment.name, inputs.keywords(moment)
            for _ in range(1 + _LEAD_IN if wiring.driving and not index else 1):
                outputs = model.step(*given, **keywords)
            inputs.feed_back(outputs)
            _write_outputs(folder / f"{name}.json", manifest, outputs)
            if append:
                projection = shot.projection(moment.conditions.calibration)
                append(drawing.on_the_road(shot.rgb(), outputs, projection, caption))
            if shot.file or not index:  # a video has too many frames for pictures of each
                _seen(model.warp(*given), manifest).save(folder / f"{name}.seen.png")
                if above := drawing.from_above(outputs, caption):
                    above.save(folder / f"{name}.above.png")


def _seen(warped: Any, manifest: Manifest) -> Image.Image:
    if manifest.monitoring:
        return Image.fromarray(warped.reshape(manifest.model_size[::-1]))
    return drawing.driving_view(warped)


def _video(path: Path, shot: Shot) -> contextlib.AbstractContextManager[Callable[[Image.Image], None] | None]:
    """Opens the video for writing. Without PyAV it only prints a note, and the pictures are still run."""
    try:
        video = video_module(f"writing {path.name}")
    except KilnError as error:
        channel.note(str(error))
        return contextlib.nullcontext()
    writer: contextlib.AbstractContextManager[Callable[[Image.Image], None]] = video.writing(path, shot.size)
    return writer


def _write_outputs(path: Path, manifest: Manifest, outputs: Parsed) -> None:
    values = {name: np.where(np.isfinite(array), array, np.array(None)).tolist() for name, array in outputs.items()}
    record = {"format_version": FORMAT_VERSION, "model": manifest.model, "synthetic": manifest.synthetic}
    path.write_text(json.dumps(record | {"outputs": values}) + "\n", encoding="utf-8")
