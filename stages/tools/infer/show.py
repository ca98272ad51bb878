"""Goes through the footage once more beside what the models gave, and writes their files, the figures and the page."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
from PIL import Image

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run.outputs import Parsed
from modelkiln_runtime.run.samples import Array
from stages.footage.inputs import views_of
from stages.footage.moment import Moment
from stages.footage.picture import Size
from stages.footage.recording import Recording
from stages.footage.sources import video_module
from stages.process.channel import channel
from stages.protocol.infer import KINDS, Findings, Replayed, Show, Shown
from stages.protocol.messages import Context
from stages.protocol.subject import Subject
from stages.tools.infer import drawing, measures, outputs
from stages.tools.infer.actions import Actions
from stages.tools.infer.figures import Tracks, findings
from stages.tools.infer.measures import Track
from stages.tools.infer.page import overlay, render
from stages.tools.infer.scene import Scene

FORMAT_VERSION = 1
_WIDEST = 1000  # pixels; the page's video is halved until it is no wider

Append = Callable[[Image.Image], None]


def run(params: Show, context: Context) -> Shown:
    models = [_Model(each) for each in params.models]
    kinds, sections, notes = {}, [], list(params.notes)
    for kind in KINDS:
        if alike := [model for model in models if model.kind == kind]:
            recording = Recording(params.footage.path, views_of(alike[0].subject.wiring), params.overrides)
            files = {name: context.scratch / f"{kind}.{name}" for name in ("video", "overlay")} if params.page else {}
            tracks, kinds[kind], size = _follow(recording, alike, files)
            sections.append(render.Section(kind, tracks, kinds[kind], size, files))
            notes += recording.notes
    shown = Shown(kinds, tuple(dict.fromkeys(notes)))
    if params.page:
        remarks = [(model.label, remark) for model in params.models for remark in model.remarks]
        render.write(params.page.path, params.title, sections, remarks, shown.notes)
    return shown


class _Model:
    """Takes one model's outputs frame by frame, and writes its own files."""

    def __init__(self, replayed: Replayed) -> None:
        self.label, self.folder, self.subject = replayed.label, replayed.results.path, Subject.at(replayed.release.path)
        manifest = self.subject.manifest
        self.kind = "driving" if manifest.driving else "monitoring"
        self.caption = manifest.model + " (made-up weights)" * manifest.synthetic
        self.track = Track(measures.DRIVING if manifest.driving else measures.MONITORING)
        self.outputs = outputs.read(replayed.outputs.path, self.subject)
        self._actions = Actions(manifest.behavior_version)
        self.folder.mkdir()

    def take(self, moment: Moment, parsed: Parsed, seen: Array) -> Scene:
        manifest, scene, stem = self.subject.manifest, Scene.of_outputs(parsed), self.folder / moment.name
        record = {"format_version": FORMAT_VERSION, "model": manifest.model, "synthetic": manifest.synthetic}
        values = {name: array.tolist() for name, array in parsed.items()}
        Path(f"{stem}.json").write_bytes(msgspec.json.encode(record | {"outputs": values}) + b"\n")  # NaN is null
        if len(seen):
            (drawing.driving_view(seen) if manifest.driving else Image.fromarray(seen[0])).save(f"{stem}.seen.png")
            if above := drawing.from_above(scene, self.caption):
                above.save(f"{stem}.above.png")
        if manifest.driving:
            self.track.append(measures.of_driving_model(parsed, moment, self._actions))
        else:
            self.track.append(measures.of_monitoring_model(parsed, moment))
        return scene


def _follow(recording: Recording, models: Sequence[_Model], files: dict[str, Path]) -> tuple[Tracks, Findings, Size]:
    """Writes the page's `files`, or if there is no page, the one driving model's drive.mp4."""
    is_driving = models[0].kind == "driving"
    kind = measures.DRIVING if is_driving else measures.MONITORING
    tracks = Tracks(kind, {model.label: model.track for model in models}, Track(kind), Track(kind))
    with contextlib.ExitStack() as stack:
        rows, append = stack.enter_context(files["overlay"].open("wb")) if files else None, None
        for index, (moment, scenes) in enumerate(_scenes(recording, models)):
            channel.progress(index, None, "frames shown")
            shot = next(iter(moment.shots.values()))
            if not index:
                size = _shown_size(shot.size) if files else shot.size
                if files or is_driving:
                    append = _video(stack, files.get("video"), models[0].folder, size)
            tracks.car.append(measures.of_car(moment) if is_driving else {})
            said = measures.of_cars_driving_model if is_driving else measures.of_cars_monitoring_model
            tracks.cars_model.append(said(moment))
            projection = shot.projection(moment.conditions.calibration, size)
            if rows and is_driving:
                scenes += [Scene.of_path(moment.prediction.path), Scene.of_path(moment.motion.path)]
                rows.writelines(overlay.row(scene, projection, size[0]) for scene in scenes)
            if append:
                picture = shot.picture.rgb(size)
                append(picture if files else drawing.on_the_road(picture, scenes[0], projection, models[0].caption))
    return tracks, findings(tracks, moment.conditions.response_times), size


def _scenes(recording: Recording, models: Sequence[_Model]) -> Iterator[tuple[Moment, list[Scene]]]:
    changed = KilnError("the footage changed during the replay: run it again once the footage is whole")
    for moment in recording:
        scenes = []
        for model in models:
            if (given := next(model.outputs, None)) is None:
                raise changed
            scenes.append(model.take(moment, *given))
        yield moment, scenes
    if any(next(model.outputs, None) for model in models):
        raise changed


def _shown_size(size: Size) -> Size:
    return size if size[0] <= _WIDEST else _shown_size((size[0] // 2, max(size[1] // 2, 1)))


def _video(stack: contextlib.ExitStack, for_page: Path | None, folder: Path, size: Size) -> Append | None:
    """Opens a video for writing. Without PyAV there is no drive.mp4, but pictures are still run."""
    try:
        video = video_module("the page" if for_page else "writing drive.mp4")
    except KilnError as error:
        if for_page:
            raise
        channel.note(str(error))
        return None
    append: Append = stack.enter_context(video.writing(for_page or folder / "drive.mp4", size))
    return append
