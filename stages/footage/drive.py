"""validate:<model>:drive: steps the runtime through a clip as a car would, and logs what it saw and gave."""

from collections import defaultdict

import numpy as np

from modelkiln_runtime.errors import InputError, KilnError
from modelkiln_runtime.format import records
from modelkiln_runtime.format.families import Wiring
from modelkiln_runtime.format.manifest import FORMAT_VERSION, Manifest, warp_unit
from modelkiln_runtime.run.models import DrivingModel, MonitoringModel
from modelkiln_runtime.run.samples import Array
from stages.compile.artifact import load_unit, open_device_for
from stages.footage.clip import CALIBRATION, Clip, DriveLog, judged_frames
from stages.process.channel import channel
from stages.protocol.footage import DriveFootage
from stages.protocol.messages import Context
from stages.validate.parity import ParityTolerance

# Footage holds only pictures. Whatever else a model takes is zero.
_GIVEN = {
    "traffic_convention": (1, 0),
    "lateral_control_params": (25, 0.25),
    "action_t": (0.25, 0.5),
    "calib": CALIBRATION,
}
_DESIRE_FRAMES = 15  # each desire in turn is held for this many frames


def run(params: DriveFootage, context: Context) -> None:
    wiring, clip = params.wiring.read(), Clip.read(params.clip.path)
    rows: dict[str, dict[str, list[Array]]] = defaultdict(lambda: defaultdict(list))
    ran = [name for name in params.units if name == warp_unit(clip.camera) or not name.startswith("warp_")]
    if wiring.has_warp:
        model, judged = _load(params, context, wiring, ran, clip), judged_frames(len(clip))
        for frame in range(len(clip)):
            channel.progress(frame, len(clip), "frames")
            for table, arrays in _step(model, wiring, clip, frame, frame in judged).items():
                for name, array in arrays.items():
                    rows[table][name].append(array)
    tables = {table: {name: np.stack(each) for name, each in arrays.items()} for table, arrays in rows.items()}
    driven = [name for name in ran if "step" not in ran or name not in wiring.interfaces] if rows else []
    units = {name: np.array(params.units[name].artifact.sha256) for name in driven}
    DriveLog(units, **tables).write(params.log.path)
    records.write(params.tolerance.path, ParityTolerance.of(context.tools, params.own_tolerance, wiring.interfaces))


def _load(
    params: DriveFootage, context: Context, wiring: Wiring, names: list[str], clip: Clip
) -> DrivingModel | MonitoringModel:
    open_device_for(context, params.units.values())
    units = {name: load_unit(params.units[name], context.tools) for name in names}
    unreleased = Manifest(
        format_version=FORMAT_VERSION,
        model="",
        target="",
        family=wiring.family,
        synthetic=False,
        behavior_version=None,
        frame_skip=wiring.frame_skip,
        model_size=wiring.model_size,
        cameras=(clip.camera,),
        toolchain=context.tools,
        tinygrad_commit=None,
        sources={},
        interfaces=wiring.interfaces,
        units={},
        files={},
    )
    kind = DrivingModel if wiring.driving else MonitoringModel
    return kind(unreleased, wiring, units, units[warp_unit(clip.camera)], ())


def _step(
    model: DrivingModel | MonitoringModel, wiring: Wiring, clip: Clip, frame: int, is_judged: bool
) -> dict[str, dict[str, Array]]:
    """This frame's row of each table of the log."""
    cameras = (*(clip.frame(view, frame) for view in clip.matrices), *clip.matrices.values())
    inputs = {
        name: np.resize(_GIVEN.get(name, 0), spec.shape).astype(spec.dtype) for name, spec in wiring.given.items()
    }
    if isinstance(model, MonitoringModel):
        return {
            "inputs": inputs,
            "outputs": model.raw_step(*cameras, **inputs),
            "seen": {"driver": model.warp(*cameras)},
        }
    width = wiring.inputs[wiring.desire].shape[-1] if wiring.desire else 8
    inputs["desire"] = np.eye(width, dtype=np.float32)[frame // _DESIRE_FRAMES % width]
    before = model.states() if is_judged else {}
    try:
        outputs = model.raw_step(*cameras, **inputs)
    except InputError as error:
        raise KilnError(f"frame {frame}: {error}") from None
    after = model.states() if is_judged else {}
    seen = dict(zip(clip.matrices, model.warp(*cameras), strict=False))
    return {"inputs": inputs, "outputs": outputs, "seen": seen, "states_before": before, "states_after": after}
