"""Mends faults in tinygrad's textures."""

from typing import Any

from tinygrad import dtypes

from stages.accelerate import patches


def match_types() -> None:
    """A texture's values are read as float32, even where the kernel goes on to treat them as float16.

    A copy to a plain float16 buffer would store them as they are, in twice the bytes that they have there. Arithmetic
    with a plain float16 would have operands of two types, which tinygrad refuses.
    """
    if not patches.LATE_RULES.exists():
        return
    from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher, UPat  # older tinygrads keep these elsewhere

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

    def widened(mixed: Any) -> Any:
        if not {dtypes.half, dtypes.float} <= {each.dtype for each in mixed.src}:
            return None
        return mixed.replace(src=tuple(x.cast(dtypes.float) if x.dtype == dtypes.half else x for x in mixed.src))

    stores, arithmetic = UPat(Ops.STORE, name="store"), UPat({*GroupOp.ALU, Ops.STACK}, name="mixed")
    rules = PatternMatcher([(stores, narrowed), (arithmetic, widened)])
    patches.LATE_RULES.set(patches.LATE_RULES.current + rules)


def shorten_searches() -> None:
    """For each padded texture, tinygrad lists all the graph behind it, though it needs nothing past the first read."""
    if not (patches.CONDITIONS.exists() and patches.HAS_OPERATION.exists()):
        return

    def has_operation(root: Any, *operations: Any) -> bool:
        pending, seen = [root], {root}
        while pending and pending[-1].op not in operations:
            new = set(pending.pop().src) - seen
            pending.extend(new)
            seen |= new
        return bool(pending)

    conditions = patches.CONDITIONS.current.__get__
    patches.CONDITIONS.set(property(lambda node: frozenset() if node.op.name == "INDEX" else conditions(node)))
    patches.HAS_OPERATION.set(has_operation)
