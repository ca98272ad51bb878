"""The steps that plan a model's drive, and drive its own units. Each export's steps drive that."""

from collections.abc import Iterator, Mapping

from modelkiln_runtime.format.manifest import DRIVE, reference_file
from pipeline.plan.diagnosis import DriveDiagnosis, ParityDiagnosis
from pipeline.plan.footage import Footage, FootageStep
from pipeline.plan.step import Step
from pipeline.plan.units import FUSED, ModelUnits
from stages.protocol.drive import DriveLong, Driven, DriveOutputs, DriveReference, DriveUnits, Itinerary, OwnUnits
from stages.protocol.footage import DecodeFootage
from stages.protocol.params import File


class DriveSteps:
    def __init__(self, units: ModelUnits) -> None:
        self._units, files, target = units, units.files, units.target
        clip = files.file("footage/clip.npz") if units.model.footage else None
        self.itinerary = Itinerary(
            units.sources, units.wiring, units.model.cameras, units.model.entry.input_ranges, clip
        )
        # With neither a warp nor a fused model, a caller runs each network alone, as its own validation does. The
        # probe loads small pickles side by side, and under a fork's own tinygrad the real ones are tried too.
        has_frames = bool({FUSED, *units.warps} & {*units.names})
        is_driven = has_frames or (len(units.names) > 1 and (target.tinygrad or target.python))
        self.driven = files.record(DRIVE, "driven", Driven) if is_driven else None
        self.shipped = {name: files.file(name) for name in [reference_file(DRIVE)] if is_driven}
        self.long = (units.task("validate", "long"),) if is_driven else ()
        self.timing = units.frame_timing("long") if is_driven else None

    def decoding(self) -> Iterator[Step]:
        units = self._units
        if clip := self.itinerary.footage:
            footage = Footage.named(units.model.footage or "", units.target.root, units.target)
            absent = f"the footage {footage.path} is not there: bring it, or change `footage`"
            start, segment = footage.start()
            decode = DecodeFootage(File(start), start.name, tuple(units.warps.values()), clip, segment)
            refusal = None if footage.origin or start.exists() else absent
            yield FootageStep(units.task("fetch", "footage"), decode, refusal=refusal, footage=footage)

    def references(self, after: tuple[str, ...]) -> Iterator[Step]:
        units, course = self._units, self._units.course
        yield Step(units.task("reference", DRIVE), DriveReference(self.itinerary, course.route, course.expected), after)

    def steps(self, diagnoses: Mapping[str, ParityDiagnosis]) -> Iterator[Step]:
        if not self.driven:
            return
        units, record = self._units, self._units.files.record
        own = OwnUnits({unit: units.compiled(unit) for unit in units.names}, units.course)
        outputs = DriveOutputs(self.shipped[reference_file(DRIVE)], record(DRIVE, "architecture", str))
        yield Step(
            units.task("validate", DRIVE),
            DriveUnits(own, outputs, self.driven),
            tuple(units.task("validate", unit) for unit in units.names),
            diagnosis=DriveDiagnosis(self.itinerary, diagnoses),
        )
        long = DriveLong(own, outputs.architecture, record("long", "frames", int), self.timing)
        yield Step(units.task("validate", "long"), long)
