"""Plants faults in a copy of tinygrad, or on the device alone, and builds or verifies whole releases under them.

Only a release can be driven, so the effect is measured of those faults that a build lets through or never meets.
"""

import importlib.util
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
from PIL import Image

from benchmarks import trained
from benchmarks.bench import Bench, Entry, NothingToMeasure, failures
from benchmarks.fault_results import FaultResult, check_in
from benchmarks.sleeping import write_sleeping
from benchmarks.tinygrad_faults import DEAD_CHANNEL, FAULTS, TinygradFault
from modelkiln_runtime.errors import KilnError
from pipeline.matrix.processes import ModuleFailed
from pipeline.plan.paths import Paths
from stages.protocol.machine import cores
from stages.protocol.synthetic import FAMILIES
from stages.reference import expected
from stages.reference.network import Reference
from stages.synthetic.build import write_model

_SMALL_IMAGES = {
    "img": (1, 12, 4, 8),
    "big_img": (1, 12, 4, 8),
    "new_img": (2, 6, 4, 8),
    "state_img_q": (2, 5, 6, 4, 8),
}
_SMALL = {"model_size": "16x8", "cameras": ["64x48"]}
_AVERAGING = """<ir_version: 9, opset_import: ["": 17]>
    g (uint8[2,6,4,8] new_img, float16[1,384] state_mean) => (float[1,384] outputs, float16[1,384] next_state_mean)
    <float rate = {0.0078125}> {
        flat = Flatten<axis = 0>(new_img)  pixels = Cast<to = 1>(flat)  mean = Cast<to = 1>(state_mean)
        apart = Sub(pixels, mean)  move = Mul(apart, rate)  outputs = Add(mean, move)
        next_state_mean = Cast<to = 10>(outputs)
    }"""
_ACTIVATIONS = ("Relu", "Gelu", "Elu")
_UNSEEN_FRAMES, _FOGGY_FRAME = 140, 29


@dataclass(frozen=True)
class Subject:
    """A model, and the way in which it ships."""

    name: str
    write: Callable[[Bench, Path], Entry]  # returns its entry in the registry
    is_trained: bool = False


def _small(family: str, bench: Bench, folder: Path, **keys: object) -> Entry:
    blueprint = FAMILIES[family]["supercombo"]
    inputs = {name: (_SMALL_IMAGES.get(name, shape), dtype) for name, (shape, dtype) in blueprint.inputs.items()}
    outputs = {name: inputs.get(name.removeprefix("next_"), port) for name, port in blueprint.outputs.items()}
    write_model(folder / "m.onnx", replace(blueprint, inputs=inputs, outputs=outputs), seed=0)
    return {"onnx": {"supercombo": "m.onnx"}, **_SMALL, **keys}


def _averaging(bench: Bench, folder: Path) -> Entry:
    onnx.save(onnx.parser.parse_model(_AVERAGING), folder / "m.onnx")
    return {"onnx": {"supercombo": "m.onnx"}, "fused": True, **_SMALL}


def _sleeping(bench: Bench, folder: Path) -> Entry:
    write_sleeping(folder / "m.onnx")
    return {"onnx": {"dmonitoring": "m.onnx"}, **_SMALL}


def _trained(name: str, bench: Bench, folder: Path) -> Entry:
    component, path = trained.model(bench, name)
    return {"onnx": {component: str(path)}, "cameras": [trained.CAMERA]}


_PLAIN = Subject("a supercombo", partial(_small, "supercombo"))
_STATEFUL = Subject("a fused stateful model", partial(_small, "stateful", fused=True))
_EXPORT = Subject("a stateful starpilot export", partial(_small, "stateful", exports=["starpilot"]))
_WITH_WARP = Subject("an iq_egpu export", partial(_small, "supercombo", exports={"iq_egpu": {"format": 3}}))
_AVERAGE = Subject("a state that averages", _averaging)
_FILMED = Subject("a fused model with footage", partial(_small, "supercombo", fused=True, footage="pictures"))
_SLEEPING = Subject("sleeping driver monitoring", _sleeping)
_TRAINED = [Subject(f"the trained {name}", partial(_trained, name), True) for name in ("monitoring", "resnet", "vit")]
# Each fault's name in FAULTS, and where it is planted.
_IN_THE_BUILD = (
    *((name, _PLAIN) for name in ("frozen", "first_address", "command_ring", "early_reuse", "short_sum")),
    ("late_freeze", _PLAIN),
    *(("stale_state", _STATEFUL), ("toward_zero", _AVERAGE)),
    *(("stale_state", _EXPORT), ("first_small_inputs", _EXPORT), ("skipped_copy", _EXPORT)),
    ("lost_clamp", _WITH_WARP),
    *((name, _SLEEPING) for name in ("no_upper_limit", "saturated_exp", "uncut_lane", "lost_sign", "half_input")),
    *(("overflowing_exp", _SLEEPING), ("lost_epsilon", _SLEEPING), ("copied_blob", _PLAIN), ("unfilled_zeros", _PLAIN)),
    *(("summed_desires", _FILMED), ("fog", _FILMED)),
    *((name, subject) for subject in _TRAINED for name in ("dead_channel", "short_product")),
)
_ON_THE_DEVICE = (
    *("frozen", "stale_state", "first_address", "first_small_inputs", "command_ring", "skipped_copy", "few_addresses"),
    *("late_stale_state", "worn_buffer", "short_shift", "every_20th", "glare"),
    *("copied_blob", "unfilled_zeros", "lost_after_idling", "late_numpy"),
)


def results(bench: Bench) -> list[FaultResult]:
    """A quick run has none of these faults, unless it asks for some by name."""
    planted = [(*each, False) for each in _IN_THE_BUILD] + [(name, _EXPORT, True) for name in _ON_THE_DEVICE]
    wanted = [each for each in planted if bench.wants(_label(*each)) and (bench.only or not bench.quick)]
    with patch.dict(os.environ, MODELKILN_DIAGNOSE="0"), ThreadPoolExecutor(cores()) as threads:
        # The faults of one model take turns, so that they share its references, and its honest build.
        groups = [[each for each in wanted if each[1] is own] for own in dict.fromkeys(each[1] for each in wanted)]
        return [each for group in threads.map(lambda group: list(_try_each(bench, group)), groups) for each in group]


def _label(name: str, subject: Subject, on_device: bool) -> str:
    return f"{name} in {subject.name}, {'on the device' if on_device else 'in the build'}"


def _try_each(bench: Bench, group: list[tuple[str, Subject, bool]]) -> Iterator[FaultResult]:
    try:
        trial = _Trial(bench, group[0][1])
    except NothingToMeasure as reason:
        print(f"skipped {group[0][1].name}: {reason}")
        return
    for name, subject, on_device in group:
        fault = trial.dead_channel() if name == "dead_channel" else FAULTS[name]
        cause, effect = trial.on_the_device(fault) if on_device else trial.in_the_build(fault)
        where, check = _label(name, subject, on_device), check_in(cause or "")
        if cause and not check:
            where, effect = f"{where}, which failed otherwise ({cause})", math.inf
        result = FaultResult(fault.kind + ", on the device only" * on_device, where, effect, check)
        bench.say(str(result))
        yield result


class _Trial:
    """One model's project. The target `faulty` has the copy of tinygrad, and the model `unseen` has footage."""

    def __init__(self, bench: Bench, subject: Subject) -> None:
        self._bench, self._folder = bench, Path(tempfile.mkdtemp(dir=bench.folder))
        self._entry = subject.write(bench, self._folder)
        footage = bench.data(trained.FOOTAGE) if subject.is_trained else write_pictures(self._folder / "pictures")
        # Small models compile sooner with tinygrad's own kernels, and large ones run sooner with ours.
        honest = {"extends": bench.target} | ({} if subject.is_trained else {"optimize": False})
        bench.project(
            self._folder.name,
            target="honest",
            targets={"honest": honest, "faulty": {"extends": "honest", "tinygrad": "fork"}},
            models={"m": self._entry, "unseen": self._entry | {"footage": str(footage)}},
        )
        installed = importlib.util.find_spec("tinygrad")
        self._start = Path((installed and installed.origin) or "")
        shutil.copytree(self._start.parent, self._folder / "fork/tinygrad", ignore=shutil.ignore_patterns("*.pyc.*"))
        self._honest, self._faulty = Paths(self._folder, "honest"), Paths(self._folder, "faulty")
        self._has_control = False

    def in_the_build(self, fault: TinygradFault) -> tuple[str | None, float | None]:
        """Returns why the build failed, or else the effect."""
        (self._folder / "fork/tinygrad/__init__.py").write_bytes(self._start.read_bytes() + fault.code.encode())
        shutil.rmtree(self._faulty.folder, ignore_errors=True)
        try:
            self._bench.kiln(self._folder, "target=faulty", "release:m")
        except ModuleFailed as error:
            return next(iter(failures(self._faulty, "m").values()), error.output), None
        return None, self._effect(fault, self._faulty)

    def on_the_device(self, fault: TinygradFault) -> tuple[str | None, float]:
        """Returns what `verify` found in an honest release, and the effect."""
        self._bench.kiln(self._folder, "release:m")
        if not self._has_control:
            self._has_control, none = True, TinygradFault("none", "any", "")
            if (found := self._run(none, self._honest, "verify"), self._effect(none, self._honest) > 1) != (
                "passed",
                False,
            ):
                raise KilnError(f"with no fault, the effect is over 1 or `verify` fails ({found})")
        problem = self._run(fault, self._honest, "verify")
        cause = "selftest" if "selftest" in problem and "no selftest" not in problem else problem
        return None if problem == "passed" else cause.split("on this device: ")[-1], self._effect(fault, self._honest)

    def _effect(self, fault: TinygradFault, built: Paths) -> float:
        self._bench.kiln(self._folder, "reference:unseen:drive")
        return float(self._run(fault, built, self._honest.build("unseen").folder))

    def _run(self, fault: TinygradFault, built: Paths, task: str) -> str:
        (code := self._folder / "fault.py").write_text(fault.code, encoding="utf-8")
        return self._bench.python("benchmarks.faulty_device", code, built.release("m"), task).splitlines()[-1]

    def dead_channel(self) -> TinygradFault:
        """Aims at the channel of the last activation that validation's own samples move least."""
        (component,), files = self._entry["onnx"], self._honest.build("m")
        self._bench.kiln(self._folder, f"reference:m:{component}")
        last = onnx.NodeProto()

        def show_last(graph: onnx.GraphProto, _: set[str]) -> None:
            last.CopyFrom(next(node for node in reversed(graph.node) if node.op_type in _ACTIVATIONS))
            graph.output.add(name=last.output[0])

        run, samples = Reference(files.onnx(component).path).altered(show_last), files.expected(component).path
        values = np.stack([run(each.inputs, {}, last.output)[0] for each in expected.read(samples).samples])
        axis = 1 if values[0].ndim == 4 else values[0].ndim - 1
        sizes = np.abs(np.moveaxis(values, axis + 1, 0)).reshape(values.shape[axis + 1], -1).max(axis=1)
        mask = [-1 if each == axis else 1 for each in range(values[0].ndim)]
        aim = f"_OP, _SHAPE, _MASK, _DEAD = {(last.op_type, values[0].shape, mask, int(sizes.argmin()))!r}\n"
        return replace(DEAD_CHANNEL, code=aim + DEAD_CHANNEL.code)


def write_pictures(folder: Path) -> Path:
    """Footage of a scene that drifts by, with one foggy frame."""
    folder.mkdir()
    scene = np.random.default_rng(0).integers(0, 256, (12, 16 + _UNSEEN_FRAMES, 3), np.uint8)
    for number in range(_UNSEEN_FRAMES):
        view = scene[:, number : number + 16]
        Image.fromarray(view // 16 + 205 if number == _FOGGY_FRAME else view).resize((64, 48)).save(
            folder / f"{number}.png"
        )
    return folder
