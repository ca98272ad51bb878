"""The networks from timm that CUDA is timed on. Each takes 12 channels, as a driving model does."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Network:
    architecture: str
    size: tuple[int, int] = (128, 256)
    dtype: str = "float16"
    options: dict[str, Any] = field(default_factory=dict)
    gain: float = 1  # of each batch normalisation; with 1, random weights can overflow float16 in a deep network


_MEAN = {"global_pool": "avg", "class_token": False}
_SMALL, _LARGE = "vit_small_patch16_224", "vit_large_patch16_224"
# The kernels were developed on these.
KNOWN = {
    **{name: Network(name) for name in ("resnet18", "fastvit_t12", "efficientnet_b2", "convnext_atto")},
    "resnet50_float32": Network("resnet50", dtype="float32"),
    "vit_small": Network(_SMALL),
    "vit_small_mean": Network(_SMALL, options=_MEAN),
    "vit_large_129": Network(_LARGE),
    "vit_large_512_mean": Network(_LARGE, (256, 512), options=_MEAN),
    "vit_large_1025": Network(_LARGE, (512, 512)),
}
# No kernel or size was chosen by the times of these.
UNSEEN = {
    name: Network(name, gain=0.8 if name == "efficientnetv2_rw_t" else 1)
    for name in (
        *("mobilenetv3_large_100", "regnety_016", "resnext50_32x4d", "densenet121", "convnext_tiny", "repvgg_a1"),
        *("efficientnetv2_rw_t", "fastvit_sa12", "deit_base_patch16_224", "mixer_s16_224"),
    )
}
NETWORKS = KNOWN | UNSEEN
