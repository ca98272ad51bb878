"""What became of each planted fault, and the verdict on them all."""

from collections import Counter
from dataclasses import dataclass

from benchmarks.bench import Bench
from modelkiln_runtime.errors import KilnError

INTOLERABLE = 5  # tolerances
_CHECKS = (
    *("parity", "finite", "responds", "varies", "replay", "pose", "history", "warp", "reference", "together"),
    *("twin", "selftest"),
)


@dataclass(frozen=True)
class FaultResult:
    kind: str
    where: str
    effect: float | None  # None if it was not measured, since nothing was released
    caught_by: str | None  # the check

    @property
    def is_large(self) -> bool:
        return self.effect is not None and self.effect > INTOLERABLE

    def __str__(self) -> str:
        return f"{self.where}: {self.caught_by or 'survived'}" + f", {self.effect or 0:.2g}" * (self.effect is not None)


def check_in(cause: str) -> str | None:
    """The check that a failure names. A step that fails for any other reason has caught nothing."""
    return check if (check := cause.partition(":")[0]) in _CHECKS else None


def report(bench: Bench, results: list[FaultResult]) -> None:
    """Fails if a fault that matters survives."""
    rows = []
    for kind in dict.fromkeys(each.kind for each in results):
        own = [each for each in results if each.kind == kind]
        checks = Counter(each.caught_by for each in own if each.caught_by)
        caught = ", ".join(f"{count} by {check}" for check, count in checks.most_common())
        large = sum(each.is_large for each in own) if any(each.effect is not None for each in own) else "not measured"
        rows.append((kind, len(own), large, caught or 0, len(own) - checks.total()))
    bench.table(("Fault", "Planted", f"Over {INTOLERABLE} tolerances", "Caught", "Survived"), rows)
    survivors = sorted((each for each in results if not each.caught_by), key=lambda each: -(each.effect or 0))
    print()
    bench.table(("Survivor", "Effect, in tolerances"), [(each.where, f"{each.effect:.2g}") for each in survivors])
    intolerable = sum(each.is_large for each in survivors)
    verdict = f"{len(survivors)} of {len(results)} faults survived, {intolerable} of them over {INTOLERABLE} tolerances"
    if intolerable:
        raise KilnError(verdict)
    print(f"\n{verdict}")
