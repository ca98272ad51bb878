"""Which rewrites `prepare` makes in a graph."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self


class Rewrite(StrEnum):
    """The rewrites that serve only speed, in the order in which they run. Any choice of them gives a right graph."""

    FOLD_CONSTANTS = "fold_constants"
    FOLD_SCALES = "fold_scales"
    EARLY_MEANS = "early_means"
    JOIN_SIBLINGS = "join_siblings"
    ROUND_SIZES = "round_sizes"
    PAD_AHEAD = "pad_ahead"
    STORE_IMAGES = "store_images"
    STORE_OPERANDS = "store_operands"
    STORE_JOINS = "store_joins"
    STORE_PRODUCTS = "store_products"
    PACK_WEIGHTS = "pack_weights"
    WIDEN = "widen"


# These help tinygrad's own kernels on any device, so they are on unless `optimize` is false.
PORTABLE = (Rewrite.EARLY_MEANS, Rewrite.ROUND_SIZES, Rewrite.STORE_PRODUCTS)
_CHANGE_WEIGHTS = {
    *(Rewrite.FOLD_CONSTANTS, Rewrite.FOLD_SCALES, Rewrite.JOIN_SIBLINGS),
    *(Rewrite.PACK_WEIGHTS, Rewrite.WIDEN),
}


@dataclass(frozen=True)
class Rewriting:
    """What `prepare` knows of the device, and which rewrites it makes for speed."""

    rewrites: tuple[Rewrite, ...] = ()
    is_gpu: bool = False
    float64: bool = True  # whether the device has that type
    textures: bool = False  # whether tinygrad keeps the operands of products in textures

    @property
    def choices(self) -> tuple[Rewrite, ...]:
        """All that suit the device. A GPU is quicker in float16 than in float32."""
        return tuple(each for each in Rewrite if not (self.is_gpu and each is Rewrite.WIDEN))

    def switched(self, *rewrites: Rewrite, on: bool) -> Self:
        kept = (each for each in Rewrite if (on if each in rewrites else each in self.rewrites))
        return replace(self, rewrites=tuple(kept))

    @property
    def changes_weights(self) -> bool:
        """If so, the graph gets a folder of its own. Otherwise its weights stay in the source's."""
        return not _CHANGE_WEIGHTS.isdisjoint(self.rewrites)
