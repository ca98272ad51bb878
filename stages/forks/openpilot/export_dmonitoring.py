"""Driver monitoring as openpilot loads it: the network, its metadata and a warp for each camera."""

from collections.abc import Sequence

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.manifest import warp_unit
from stages.export.format import Jit, Pickle, PickleExport, Subject, need_cameras


class DriverMonitoring(PickleExport):
    takes = ("dmonitoring",)

    def units(self, components: Sequence[str], warps: Sequence[str]) -> Sequence[str]:
        return (*components, *warps)

    def check(self, subject: Subject) -> None:
        if not subject.wiring.monitoring:
            raise KilnError("it needs a `dmonitoring` component whose input_img is the warp's flat uint8 luma")
        need_cameras(subject)

    def files(self, subject: Subject) -> dict[str, Pickle]:
        warps = map(warp_unit, subject.cameras)
        return {
            "dmonitoring_model_tinygrad.pkl": Pickle(Jit("dmonitoring")),
            "dmonitoring_model_metadata.pkl": Pickle(subject.wiring.interfaces["dmonitoring"].metadata),
            **{f"dm_{warp}_tinygrad.pkl": Pickle(Jit(warp)) for warp in warps},
        }


FORMAT = DriverMonitoring
