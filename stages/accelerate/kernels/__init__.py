"""How each kernel is tiled for its device: by a cost model, or as the tuner measured."""

from stages.accelerate.patches import Missing, Patch

# This comes before any import of tinygrad's internals here, whose error would not tell the user what it means.
if not Patch("tinygrad.uop.ops:AxisType.REDUCE").exists():
    raise Missing("ours are written for the loops of tinygrad 0.14, so this tinygrad chooses its own")
