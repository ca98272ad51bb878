"""About openpilot 0.11.0: `bare`, and a warp that keeps each camera's last frames in a ring of channels."""

from collections.abc import Sequence

from modelkiln_runtime.format.signature import COMPUTE, IMAGE_QUEUES, Signature
from stages.export import conventions, policy
from stages.export.conventions import FRAMES, called, changed
from stages.export.format import Camera, Jit, Own, Pickle, Subject, need_cameras, own_warps
from stages.forks.openpilot.bare import Bare
from stages.forks.openpilot.layout import FRAME_SKIP


class Ring(Bare):
    def own_units(self, components: Sequence[str], cameras: Sequence[Camera]) -> dict[str, Own]:
        return own_warps(cameras)

    def check(self, subject: Subject) -> None:
        super().check(subject)
        policy.need_pairs(subject.wiring)
        policy.need_frame_skip(subject.wiring, FRAME_SKIP)
        need_cameras(subject)

    def warp_signature(self, subject: Subject, camera: Camera) -> Signature:
        warp = conventions.with_image_queues(conventions.warp(subject, camera), subject.wiring)
        rows, channels, *sides = warp.arguments["img_q"].shape
        warp = changed(changed(warp, *IMAGE_QUEUES, shape=(rows * channels, *sides)), *FRAMES, place=COMPUTE)
        returns = () if self.in_place else ("img_q", "img", "big_img_q", "big_img")
        return called(warp, order=("img_q", "frame", "tfm", "big_img_q", "big_frame", "big_tfm"), returns=returns)

    def files(self, subject: Subject) -> dict[str, Pickle]:
        warps = {f"{warp}_tinygrad.pkl": Pickle(Jit(warp)) for warp in own_warps(subject.cameras)}
        return super().files(subject) | warps
