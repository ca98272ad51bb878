"""A shorter exp2 for CPUs. Gelu, tanh, sigmoid and softmax all come down to it."""

import struct

from tinygrad.dtype import dtypes
from tinygrad.uop import Ops
from tinygrad.uop.ops import PatternMatcher, UOp, UPat

# A minimax fit of 2**x from -0.5 to 0.5, highest power first.
_COEFFICIENTS = (0.00132647423, 0.00967151276, 0.0555073371, 0.240222421, 0.693146978, 1.0)
# Adding this rounds to a whole number, and leaves that number's biased exponent in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
_ROUNDER_BITS = struct.unpack("i", struct.pack("f", _ROUNDER))[0]


def _exp2(power: UOp) -> UOp:
    """Within 3e-7 of the truth. Below 2**-126.5 it is 0, from 2**127.5 it is infinite, and NaN stays NaN."""
    power = (power < -127.0).where(power.const_like(-127.0), power)
    power = (power > 128.0).where(power.const_like(128.0), power)
    rounded = power + _ROUNDER
    fraction = power - (rounded.bitcast(dtypes.int32) - _ROUNDER_BITS).cast(dtypes.float32)
    result = fraction.const_like(_COEFFICIENTS[0])
    for coefficient in _COEFFICIENTS[1:]:
        result = result * fraction + coefficient
    scaled: UOp = result * (rounded.bitcast(dtypes.uint32) << 23).bitcast(dtypes.float32)
    return scaled


short_exp2 = PatternMatcher([(UPat(Ops.EXP2, dtypes.float32, src=(UPat.var("power", dtypes.float32),)), _exp2)])
