"""`python -m tests.readme_picture FOLDER` makes docs/compare.png. It needs Chromium and Playwright.

It draws a drive and writes its log, fits two toy models to another such drive, and compares them on the first.
"""

import io
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
from PIL import Image, ImageDraw
from playwright.sync_api import sync_playwright

from modelkiln_runtime.format.quantities import LINE_METRES, PLAN_SECONDS
from modelkiln_runtime.run.calibration import camera_matrix, warp_matrix
from pipeline.cache_folder import default_folder
from stages.protocol.synthetic import Blueprint, consecutive
from stages.synthetic.builder import writing
from stages.tools.infer.scene import projected
from tests.support import logs
from tests.support.clips import write_clip
from tests.support.kiln import ROOT, Kiln

CAMERA, SIZE, FOCAL_LENGTH, HEIGHT = (1344, 760), (896, 506), 1141.5, 1.22
COMMA_FOUR = 7  # as a log names it
LANES = (-5.4, -1.8, 1.8, 5.4)
SLICES = consecutive(plan=990, lane_lines=528, lane_lines_prob=8, lead=144, lead_prob=3)
TIMES, DISTANCES = np.array(PLAN_SECONDS), np.array(LINE_METRES)


class Drive:
    """A winding road, and a car that follows another along it. Each array has a value for every frame."""

    def __init__(self, seed, frames):
        self.times, phases = np.arange(frames + 400) / 20, np.random.default_rng(seed).uniform(0, 7, 4)
        self.lead = 30 + 10 * np.sin(self.times / 2.3 + phases[0]) + 5 * np.sin(self.times / 1.1 + phases[1])
        self.acceleration = 0.05 * (self.lead - 30)
        self.speed = 24 + np.cumsum(self.acceleration) / 20
        self.metres = np.cumsum(self.speed) / 20
        self.curvature = 2e-3 * np.sin(self.metres / 90 + phases[2]) + 8e-4 * np.sin(self.metres / 47 + phases[3])
        self.heading = np.cumsum(self.curvature * self.speed) / 20
        self.right = np.cumsum(self.heading * self.speed) / 20

    def at(self, frame, ahead, right=0.0, up=0.0):
        """Points beside the middle of the lane, as the camera has them."""
        ahead = np.asarray(ahead, float)
        bend = np.interp(self.metres[frame] + ahead, self.metres, self.right) - self.right[frame]
        return np.stack(np.broadcast_arrays(ahead, bend - self.heading[frame] * ahead + right, HEIGHT - up), -1)

    def picture(self, frame, size, projection):
        picture = Image.new("RGB", (2 * size[0], 2 * size[1]), (168, 200, 230))
        pen, driven, lead = ImageDraw.Draw(picture), self.metres[frame], self.lead[frame]

        def fill(colour, *parts):
            pen.polygon((2 * projected(np.vstack(parts), projection)).ravel().tolist(), colour)

        def strip(colour, ahead, left, right):
            fill(colour, self.at(frame, ahead, left), self.at(frame, ahead, right)[::-1])

        def board(colour, ahead, left, right, low, high):
            fill(colour, self.at(frame, ahead, np.array([left, left, right, right]), np.array([low, high, high, low])))

        road = np.geomspace(2, 320, 60)
        fill((106, 138, 92), [(2, -9, HEIGHT), (400, -900, HEIGHT), (400, 900, HEIGHT), (2, 9, HEIGHT)])
        strip((66, 68, 74), road, -6.2, 6.2)
        for line in LANES[::3]:
            strip((232, 232, 226), road, line - 0.08, line + 0.08)
        for start in np.arange(190 - driven % 12, 0, -12):
            for line in LANES[1:3]:
                strip((232, 232, 226), np.clip([start, start + 4], 2, None), line - 0.08, line + 0.08)
        for ahead in np.arange(300 - driven % 30, 5, -30):
            for side in (-11, 12):
                board((84, 66, 50), ahead, side - 0.2, side + 0.2, 0, 1.6)
                fill((52, 96, 62), self.at(frame, ahead, side + np.array([-2, 0, 2]), np.array([1.5, 8, 1.5])))
        board((20, 20, 22), lead, -0.85, 0.85, 0, 0.3)
        board((190, 40, 44), lead, -0.9, 0.9, 0.25, 1.4)
        board((40, 48, 60), lead, -0.7, 0.7, 0.9, 1.3)
        return picture.reduce(2)

    def outputs(self, frame):
        """What a perfect model would give."""

        def later(values):
            return np.interp(self.times[frame] + TIMES, self.times, values)

        plan = np.zeros((33, 15))
        plan[:, :2] = self.at(frame, later(self.metres) - self.metres[frame])[:, :2]
        plan[:, 3], plan[:, 6] = later(self.speed), later(self.acceleration)
        plan[:, 11], plan[:, 14] = later(self.heading) - self.heading[frame], later(self.curvature * self.speed)
        lanes = np.array([self.at(frame, DISTANCES, line)[:, 1:] for line in LANES])
        lead = np.resize([*self.at(frame, self.lead[frame])[:2], 0, 0], 72)
        return np.concatenate([plan, 0 * plan, lanes, 0 * lanes, np.resize([-1, 1], 8), lead, 0 * lead, [3] * 3], None)

    def write(self, folder, frames):
        projection = camera_matrix(SIZE, FOCAL_LENGTH * SIZE[0] / CAMERA[0], (0, 0, 0))
        write_clip(folder / "qcamera.ts", (self.picture(frame, SIZE, projection) for frame in range(frames)))
        events = [logs.event("initData", 0, deviceType=COMMA_FOUR), *logs.index("qRoadEncodeIdx", range(frames))]
        for n in range(frames):
            events += [
                logs.event("liveCalibration", n, rpyCalib=[0, 0, 0]),
                logs.event("carState", n, vEgo=float(self.speed[n]), aEgo=float(self.acceleration[n])),
                logs.event("cameraOdometry", n, rot=[0, 0, float(self.curvature[n] * self.speed[n])]),
            ]
        logs.write_log(folder / "rlog.zst", events)


def fit(folder, drive, frames, cells):
    """Each model is one linear layer over the speed and the means of the picture's cells, which have these widths."""
    projection = np.linalg.inv(warp_matrix(CAMERA)) @ camera_matrix(CAMERA, FOCAL_LENGTH, (0, 0, 0))
    pictures = [drive.picture(frame, (512, 256), projection).convert("YCbCr").reduce(2) for frame in frames]
    planes = 16 + np.array(pictures, np.float32).transpose(0, 3, 1, 2)[:, ::2] * 219 / 255  # Y and V, as in a video
    wanted = np.array([drive.outputs(frame) for frame in frames])
    inputs = {"img": ((1, 12, 128, 256), "uint8"), "lateral_control_params": ((1, 2), "float32")}
    blueprint = Blueprint(inputs, {"outputs": ((1, wanted.shape[1]), "float32")}, SLICES)
    for name, cell in cells.items():
        means = planes.reshape(len(frames), 2, 128 // cell, cell, 256 // cell, cell).mean((3, 5))
        features = np.column_stack([means.reshape(len(frames), -1), 1000 * drive.speed[frames]]).astype(float)
        centred = features - features.mean(0)
        weights = np.linalg.solve(centred.T @ centred + 3e4 * np.eye(centred.shape[1]), centred.T @ wanted)
        with writing(path := folder / f"{name}.onnx", blueprint) as graph:
            image = graph.cast(graph.concat([graph.cut(graph.inputs["img"], 1, at, at + 1) for at in (6, 11)], 1))
            image = graph.op(
                "AveragePool", image, shape=(1, *means.shape[1:]), kernel_shape=[cell] * 2, strides=[cell] * 2
            )
            speed = graph.op("Mul", graph.cut(graph.inputs["lateral_control_params"], 1, 0, 1), graph.constant(1000))
            seen = graph.concat([graph.reshape(image, 1, -1), speed], 1)
            graph.output("outputs", graph.affine(seen, weights.T, wanted.mean(0) - features.mean(0) @ weights))
        model = onnx.load(path)  # its weights are fitted, so it loses the mark of made-up ones
        onnx.helper.set_model_props(model, {x.key: x.value for x in model.metadata_props if x.key == "output_slices"})
        onnx.save(model, path)


def main(folder):
    kiln, cells = Kiln(folder, default_folder()), {"current": 8, "candidate": 32}
    Drive(1, 600).write(folder / "a drawn road", 600)
    fit(folder, Drive(2, 8000), np.arange(0, 8000, 5), cells)
    kiln.registry({name: {"onnx": {"supercombo": f"{name}.onnx"}} for name in cells}, cameras=["1344x760"]).run()
    print(kiln.run("infer", *cells, "a drawn road").output)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 860})
        page.goto((folder / "artifacts/cpu/infer/compare.html").as_uri())
        page.click(".ready .moments a")
        while page.evaluate("document.querySelector('video').seeking"):
            page.wait_for_timeout(1000)
        picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    picture.quantize(200, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(
        ROOT / "docs/compare.png", optimize=True
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
