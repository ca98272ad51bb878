"""IQ.Pilot's warps: a file for each camera, with the digest that the fork recomputes before it trusts the file."""

from collections.abc import Sequence

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.manifest import warp_unit
from stages.export.format import Jit, Pickle, PickleExport, Selftest, Subject, need_cameras

_MODEL_SIZE = (512, 256)


class IqWarp(PickleExport):
    def units(self, components: Sequence[str], warps: Sequence[str]) -> Sequence[str]:
        return warps

    def check(self, subject: Subject) -> None:
        if not subject.wiring.driving:
            raise KilnError("it is no driving model")
        if subject.wiring.model_size != _MODEL_SIZE:
            raise KilnError("IQ.Pilot takes only a `model_size` of 512x256")
        need_cameras(subject)

    def files(self, subject: Subject) -> dict[str, Pickle]:
        shared = {"frame_skip": subject.wiring.frame_skip, "model_size": _MODEL_SIZE}
        warps = {camera: warp_unit(camera) for camera in subject.cameras}
        return {
            f"emac_{warp}_tinygrad.pkl": Pickle({camera: Jit(warp), **shared, "selftest": Selftest(warp)})
            for camera, warp in warps.items()
        }


FORMAT = IqWarp
