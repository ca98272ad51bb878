"""Driver monitoring in the layouts before `generic`. They differ only in its warp."""

from collections.abc import Sequence
from dataclasses import replace

from modelkiln_runtime.format.signature import CLAMPED_WARP, Signature
from stages.export import conventions
from stages.export.format import Camera, Own, Pickle, Subject, own_warps
from stages.forks.openpilot.export_dmonitoring import DriverMonitoring
from stages.forks.openpilot.layout import MODEL_FILES, OpenpilotLayout


class Monitoring(OpenpilotLayout):
    def units(self, components: Sequence[str], warps: Sequence[str]) -> Sequence[str]:
        return components if self.name in ("bare", "ring") else (*components, *warps)

    def own_units(self, components: Sequence[str], cameras: Sequence[Camera]) -> dict[str, Own]:
        return own_warps(cameras) if self.name == "ring" else {}

    def chunked(self) -> tuple[str, ...]:
        return () if self.name in ("bare", "ring") else MODEL_FILES

    def check(self, subject: Subject) -> None:
        super().check(subject)
        if self.name != "bare":  # `bare` has no warp, and so takes the older models too
            DriverMonitoring().check(subject)

    def warp_signature(self, subject: Subject, camera: Camera) -> Signature:
        return replace(conventions.warp(subject, camera), kind=CLAMPED_WARP)

    def files(self, subject: Subject) -> dict[str, Pickle]:
        files = DriverMonitoring().files(replace(subject, cameras=()) if self.name == "bare" else subject)
        network = next(iter(files))
        return files | {network: replace(files[network], container=self.container or "plain")}
