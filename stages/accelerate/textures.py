"""Mends a fault in tinygrad's textures."""

from typing import Any

from tinygrad import dtypes

from stages.accelerate import patches


def narrow_stores() -> None:
    """A texture's values are read as float32. A kernel that only copies them to a plain float16 buffer would store
    them as they are, in twice the bytes that they have there.
    """
    if not patches.LATE_RULES.exists():
        return
    from tinygrad.uop.ops import Ops, PatternMatcher, UPat  # older tinygrads keep these elsewhere

    def narrowed(store: Any) -> Any:
        place, value, *rest = store.src
        if place.dtype != dtypes.half or value.dtype != dtypes.float:
            return None
        if (lanes := value.max_numel()) == 1:
            return store.replace(src=(place, value.cast(dtypes.half), *rest))
        # OpenCL cannot cast a whole vector. This late, an index must have a type, and trees order the two differently.
        indices = (type(store).const(b=lane, dtype=dtypes.int) for lane in range(lanes))
        first, *others = (value.index(index).cast(dtypes.half) for index in indices)
        return store.replace(src=(place, first.stack(*others), *rest))

    rules = PatternMatcher([(UPat(Ops.STORE, name="store"), narrowed)])
    patches.LATE_RULES.set(patches.LATE_RULES.current + rules)
