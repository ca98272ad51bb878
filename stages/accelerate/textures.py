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
        is_too_wide = place.dtype == dtypes.half and value.dtype == dtypes.float
        return store.replace(src=(place, value.cast(dtypes.half), *rest)) if is_too_wide else None

    rules = PatternMatcher([(UPat(Ops.STORE, name="store"), narrowed)])
    patches.LATE_RULES.set(patches.LATE_RULES.current + rules)
