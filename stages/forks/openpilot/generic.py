"""The newest openpilot: a stateful driving model or driver monitoring, with a file for each warp."""

from collections.abc import Sequence

from modelkiln_runtime.format.manifest import warp_unit
from modelkiln_runtime.format.signature import Signature
from stages.export import generic
from stages.export.format import OWN, Camera, Own, Pickle, Subject, need_cameras, own_warps
from stages.forks.openpilot.layout import MODEL_FILES, OpenpilotLayout


class Generic(OpenpilotLayout):
    def own_units(self, components: Sequence[str], cameras: Sequence[Camera]) -> dict[str, Own]:
        return {OWN: Own("network" if "dmonitoring" in components else "step")} | own_warps(cameras)

    def chunked(self) -> tuple[str, ...]:
        """An arena's loader maps one whole file."""
        return () if self.container in (None, "arena") else MODEL_FILES

    def check(self, subject: Subject) -> None:
        super().check(subject)
        self.need_family(subject.wiring, "stateful", "dmonitoring")
        generic.check(subject.wiring)
        need_cameras(subject)

    def signature(self, subject: Subject) -> Signature:
        return generic.signature(subject.wiring)

    def warp_signature(self, subject: Subject, camera: Camera) -> Signature:
        return generic.warp_signature(subject, camera)

    def files(self, subject: Subject) -> dict[str, Pickle]:
        driving = f"{self.prefix(subject)}driving"
        model, warps = (driving, driving) if subject.wiring.driving else ("dmonitoring_model", "dm")
        files = {
            f"{model}_tinygrad.pkl": Pickle(generic.content(subject), self.container or "arena", self.retargetable)
        }
        for camera in subject.cameras:
            unit = warp_unit(camera)
            content = generic.warp_content(subject, camera, unit)
            files[f"{warps}_{unit}_tinygrad.pkl"] = Pickle(content, retargetable=self.retargetable)
        return files
